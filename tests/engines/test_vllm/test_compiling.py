"""The adapter's Triton kernels compile for a GPU, which the interpreter does not show."""

import os
import subprocess
import sys


def compile_kernels():
    import triton
    from triton.backends.compiler import GPUTarget

    from moegraph.engines.vllm import bias, logprobs, rows, verifier

    def compile(kernel, types, *constants):
        types = [*types, *["constexpr"] * len(constants)]
        signature = dict(zip(kernel.arg_names, types, strict=True))
        values = {name: None for name, kind in signature.items() if kind == "constexpr"}
        values |= dict(zip(kernel.arg_names[-len(constants) :], constants, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, values)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]

    ints, longs, floats = "*i32", "*i64", "*fp32"
    target, drafter = (longs, floats, ints, floats, floats), (longs, floats)
    compile(rows._gather, [target, ints, target, longs, ints, "i32"], 1024)
    compile(rows._gather, [drafter, "constexpr", drafter, longs, "constexpr", "i32"], 1024)
    state = [ints, ints, floats, "i32", ints, ints, ints, "i32"]
    compile(bias._list_biases, [ints, floats, "i32", longs, longs, *state], 2048)
    scores = [longs, floats, longs, longs, floats, longs, floats, "i32"]
    for logits in (floats, "*bf16"):
        compile(logprobs._lay_out, [*scores, logits, "i32", "i32"], 32, 8192)
    compile(verifier._collect, [longs, ints, longs, "*u8", "*u1", ints], 3, 4, 1)


def test_the_kernels_compile_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def test_the_adapter_imports_where_vllm_runs_without_triton():
    program = "import sys; sys.modules['triton'] = None; import moegraph.engines.vllm.worker"
    subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    compile_kernels()
