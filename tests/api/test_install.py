"""install(), uninstall() and the command line."""

import subprocess
import sys
import textwrap
import time

import pytest
import ray
from ray.dag import DAGNode, InputNode

import ray_asyncdag
from tests.helpers import Worker, chain

pytestmark = pytest.mark.slow


def engine_here():
    return DAGNode.experimental_compile.__module__.split(".")[0]


def test_install_and_uninstall_are_exact_and_repeatable(worker):
    originals = DAGNode.experimental_compile, ray.wait
    for _ in range(2):
        ray_asyncdag.install()
    graph = chain(worker).experimental_compile(None, 1000, True)
    ref, plain = graph.execute(1), ray.put(2)
    assert ray.wait([ref]) == ([ref], [])
    assert ray.wait([plain], timeout=5) == ([plain], [])
    for _ in range(2):
        ray_asyncdag.uninstall()
    assert (DAGNode.experimental_compile, ray.wait) == originals
    assert ray.get(graph.execute(3)) == 3
    graph.teardown()


def test_install_after_init_reaches_new_actors_only(worker, installed):
    def look():
        import os

        return engine_here(), os.environ.get("COLOUR")

    new = Worker.options(runtime_env={"env_vars": {"COLOUR": "red"}}).remote()
    assert ray.get(new.apply.remote(look)) == ("ray_asyncdag", "red")
    assert ray.get(Worker.remote().apply.remote(engine_here)) == "ray_asyncdag"
    assert ray.get(worker.apply.remote(engine_here)) == "ray"


@pytest.mark.parametrize("hook", ["None", "mark", "'gc.disable'"])
def test_install_before_init_reaches_tasks_and_keeps_the_users_hook(run_script, hook):
    output = run_script(f"""
        import gc, ray_asyncdag

        def mark():
            gc.disable()

        ray_asyncdag.install()
        connect(runtime_env={hook} and {{"worker_process_setup_hook": {hook}}})

        def look():
            return ray.dag.DAGNode.experimental_compile.__module__.split(".")[0], gc.isenabled()

        @ray.remote(num_cpus=0, runtime_env={{"env_vars": {{"OWN": "1"}}}})
        class Actor:
            def look(self):
                return look()

        print(*ray.get([ray.remote(look).remote(), Actor.remote().look.remote()]))
    """)
    assert output.count(str(("ray_asyncdag", hook == "None"))) == 2


def test_a_bare_execute_is_a_barrier_for_plain_calls_and_teardown(workers, installed):
    a, b, _ = workers
    with InputNode() as inp:
        dag = b.record.bind(a.apply.bind(lambda value: time.sleep(0.02) or value, inp))
    graph = dag.experimental_compile()
    for i in range(3):
        graph.execute(i)
        assert ray.get(b.history.remote())[-1] == (i,)
    graph.execute("last")
    graph.teardown()
    assert ray.get(b.history.remote())[-1] == ("last",)


def test_held_refs_and_futures_are_no_barrier(workers, installed, compiled, gate):
    a, b, _ = workers
    graph = compiled(chain((a, gate), b))
    ref = graph.execute(0)
    graph.submit(1)
    assert ray.get(b.echo.remote(2)) == 2
    gate.open()
    assert ray.get(ref) == 0


def test_the_command_runs_an_unchanged_script(run_script):
    output = run_script(
        """
        import dataclasses, pickle

        @dataclasses.dataclass
        class Request:
            words: list

        @ray.remote(num_cpus=0)
        class Echo:
            def echo(self, value):
                return value

        if __name__ == "__main__":
            connect()
            with InputNode() as inp:
                graph = Echo.remote().echo.bind(inp).experimental_compile()
            request = pickle.loads(pickle.dumps(Request(sys.argv[1:])))
            print(type(graph).__module__, ray.get(graph.execute(request)))
        """,
        *("--help", "two words", "--"),
        launcher=("-m", "ray_asyncdag", "run"),
    )
    assert output.startswith("ray_asyncdag")
    assert "Request(words=['--help', 'two words', '--'])" in output


def test_the_command_passes_on_the_exit_code_and_names_a_missing_script(tmp_path):
    (tmp_path / "fails.py").write_text("raise SystemExit(7)")
    command = [sys.executable, "-m", "ray_asyncdag", "run"]
    assert subprocess.run([*command, tmp_path / "fails.py"]).returncode == 7
    missing = subprocess.run([*command, "absent.py"], capture_output=True, text=True)
    assert (missing.returncode, "no such script: absent.py" in missing.stderr) == (2, True)


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_the_command_runs_a_module_and_reaches_its_children(tmp_path, method):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
            import multiprocessing, sys
            from ray.dag import DAGNode

            def report():
                print(DAGNode.experimental_compile.__module__.split(".")[0], *sys.argv[1:])

            if __name__ == "__main__":
                child = multiprocessing.get_context(sys.argv[1]).Process(target=report)
                child.start()
                child.join()
        """)
    )
    command = [sys.executable, "-m", "ray_asyncdag", "run", "-m", "job", method, "-m"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert done.stdout == f"ray_asyncdag {method} -m\n", done.stderr


def test_graphs_and_pools_work_with_rays_tracing_on(run_script, tmp_path, monkeypatch):
    (tmp_path / "tracing_hook.py").write_text(
        "from opentelemetry import trace\nfrom opentelemetry.sdk.trace import TracerProvider\n"
        "def set_up(): trace.set_tracer_provider(TracerProvider())\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    output = run_script("""
        import ray_asyncdag

        ray.init("local", include_dashboard=False, _tracing_startup_hook="tracing_hook:set_up")

        class Plain:
            def echo(self, value):
                return value

        class Async:
            async def echo(self, value):
                return value

        for kind in (Plain, Async):
            actor = ray.remote(num_cpus=0)(kind).remote()
            with InputNode() as inp, ray_asyncdag.compile(actor.echo.bind(value=inp)) as graph:
                print(graph.execute(1).get(), ray.get(actor.echo.remote(2)))
            with ray_asyncdag.ReplicaPool([actor], "echo") as pool:
                print(pool.submit(3).result())
    """)
    assert output.split() == ["1", "2", "3"] * 2
