"""Real vLLM without a GPU. Its wheel has no CPU kernels, so a platform plugin supplies them."""

MODEL = "distilbert/distilgpt2"
OPTIONS = dict(
    dtype="float32",
    enforce_eager=True,
    max_model_len=256,
    max_num_seqs=8,
    kv_cache_memory_bytes=200 << 20,
)


def platform():
    return f"{__name__}.platform_class.PlainCpuPlatform"
