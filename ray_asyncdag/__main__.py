from ray_asyncdag.cli import main

main()
