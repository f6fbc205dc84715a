"""When the kernels cannot be trusted, XLA runs. Their compiled code survives a damaged cache."""

import json
import os
import subprocess
import sys

import jax
import numba
import numpy as np
import pytest
from numba.core import caching, types

import specjax
from specjax import cpu, trials
from specjax.cpu import ffi, launch, trust
from specjax.cpu.native import compile_function
from specjax.linear import matmul, packed, prepare_weight
from specjax.runtime import disk_cache
from tests.support import ROOT, TARGETS

HEADER = ffi.read_header()


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("  XLA_FFI_Args args;", "  int32_t in_the_padding;\n  XLA_FFI_Args args;", None),
        ("  XLA_FFI_Args args;", "  int64_t more;\n  XLA_FFI_Args args;", "CallFrame.args.size"),
        ("  void** rets;", "  void** more;\n  void** rets;", "CallFrame.attrs.attrs"),
        ("  int64_t rank;", "  int64_t rank[2];", "Buffer.data"),
        ("  int64_t rank;", "  Unknown rank;", "Buffer.data"),
        ("  _XLA_FFI_API_STRUCT_FIELD(XLA_FFI_State_Set);", "", "Api.ThreadPool_Schedule"),
        ("  XLA_FFI_Task* task;", "  XLA_FFI_Task* task;\n  int more;", "ThreadPool_Schedule_Args"),
        ("API_MAJOR 0", "API_MAJOR 1", "API_MAJOR"),
        ("Extension_Metadata = 1", "Extension_Metadata = 12", "Extension_Metadata"),
    ],
)
def test_a_change_of_xlas_header_counts_if_it_moves_what_the_handler_reads(old, new, found):
    assert old in HEADER
    assert ffi.difference(HEADER.replace(old, new)) == found


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Forgets what a new process would not know."""

    def forget():
        monkeypatch.setattr(trust, "_failures", [])
        monkeypatch.setattr(trials, "_verdicts", {})
        trust._try_kernels.cache_clear()

    monkeypatch.setattr(disk_cache, "open_folder", lambda: disk_cache.Folder(tmp_path))
    forget()
    yield forget
    trust._try_kernels.cache_clear()


def fail(*_):
    raise FileNotFoundError("broken\nat length")


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (ffi, "read_header", lambda: HEADER.replace("void** args;", ""), "unknown FFI layout"),
        (ffi, "read_header", fail, "broken"),
        (numba.config, "DISABLE_JIT", 1, "NUMBA_DISABLE_JIT"),
        (launch, "_register", fail, "broken"),
        (packed, "_pad", lambda xp, array, *_: 2 * array, "differs from XLA's"),
    ],
)
def test_xla_takes_over_with_one_message(owner, name, value, reason, restart, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, value)
    for _ in range(2):
        weight = prepare_weight(np.ones((32, 16)), dtype="float32")
        assert isinstance(weight, jax.Array)
    assert (matmul(np.ones((2, 16), np.float32), weight) == 16).all()
    [message] = caplog.messages
    assert reason in message


def test_a_failure_to_compile_is_forgotten_and_a_pass_is_kept(restart, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(launch, "_register", fail)
        assert "broken" in cpu.objection("float32")
    restart()
    assert cpu.has_kernels("float32")
    restart()
    monkeypatch.setattr(trust, "_exercise", fail)
    assert cpu.has_kernels("float32")


WITHOUT_NUMBA = """
import sys
sys.modules["numba"] = None
import jax, jax.numpy as jnp, specjax
engine = specjax.load(sys.argv[1], None, dtype="float32")
print(engine.generate([[5, 6]], max_new_tokens=5, temperature=0)[0].token_ids)
x = jnp.ones((512, 16), jnp.bfloat16)
jax.eval_shape(specjax.linear.matmul, x, x)
"""


def test_without_numba_the_tokens_are_the_same(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": tmp_path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-c", WITHOUT_NUMBA, TARGETS / "llama"]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("XLA replaces the CPU kernels") == 1
    engine = specjax.load(TARGETS / "llama", None, dtype="float32")
    [expected] = engine.generate([[5, 6]], max_new_tokens=5, temperature=0)
    assert json.loads(result.stdout) == expected.token_ids


def triple(x):
    return 3 * x


def is_from_cache():
    compiled = compile_function(triple, types.int64(types.int64))
    assert compiled.ctypes(5) == 15
    return bool(compiled.cache_hits)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-9], lambda data: data[:500] + bytes(500) + data[1000:]],
    ids=["empty", "cut", "hole"],
)
def test_damaged_code_is_compiled_again_once(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [is_from_cache(), is_from_cache()] == [False, True]
    for path in tmp_path.glob("*/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert [is_from_cache(), is_from_cache()] == [False, True]


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder as Linux does")
@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_package_folder(has_home, tmp_path, monkeypatch):
    """A file in a folder's place stops root too."""
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    in_tree = caching.InTreeCacheLocator
    monkeypatch.setattr(in_tree, "get_cache_path", lambda _: str(tmp_path / "file/__pycache__"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ("home" if has_home else "file")))
    assert [is_from_cache(), is_from_cache()] == [False, has_home]
