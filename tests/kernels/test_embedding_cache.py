import os

import pytest
import torch

import kernelscope as ks
from kernelscope.examples.overlap import cache_model
from kernelscope.examples.overlap.cache_search import CacheSearch
from kernelscope.kernels.embedding_cache import stages
from kernelscope.kernels.embedding_cache.cache import EmbeddingCache
from support import python


class Portable(EmbeddingCache):
    def _make_stages(self, table, sets, device):
        return stages.CppStages(table, sets, device, portable=True)


class TorchOps(EmbeddingCache):
    def _make_stages(self, table, sets, device):
        return stages.TorchStages(table, sets, device)


class WithoutSecondLookUp(EmbeddingCache):
    def _looked_up_again(self, placed):
        self._settle()
        return placed


@pytest.fixture(autouse=True)
def _small_batches_are_shared_out(monkeypatch):
    monkeypatch.setattr(stages, "INDICES_PER_WORKER", 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [EmbeddingCache, Portable, TorchOps])
@pytest.mark.parametrize("cap", [1, 2, 3, 8, 64, None])
def test_hits_evictions_and_locks_are_those_of_the_plain_model(kind, cap):
    for seed in range(8):
        assert cache_model.difference_from_model(kind, 100 * (cap or 0) + seed, cap) is None


@pytest.mark.slow
def test_the_model_notices_a_cache_that_never_unlocks(monkeypatch):
    monkeypatch.setattr(stages.CppStages, "unlock", lambda self, lines: None)
    assert "locks" in cache_model.difference_from_model(EmbeddingCache, 0, 1)


def test_the_hash_is_murmur3s():
    # These are the inverses, modulo 2**64, of the finaliser's multipliers.
    for index in (0, 1, 2**40 + 7):
        x = cache_model.finalise(index)
        for inverse in (0x9CB4B2F8129337DB, 0x4F74430C22A54005):
            x = (x ^ x >> 33) * inverse % 2**64
        assert x ^ x >> 33 == index


@pytest.mark.parametrize("cap", [1, 8])
def test_pipelined_training_on_a_thrashing_cache_ends_with_embedding_bags_weights(cap):
    error, cache = cache_model.training_error(EmbeddingCache, cap, steps=200)
    assert error < 1e-9
    assert min(cache.counters) > 200


def test_that_training_goes_wrong_without_the_second_look_up():
    assert cache_model.training_error(WithoutSecondLookUp, 1, steps=200)[0] > 1e-3


@pytest.mark.parametrize("sets", [1024, 1000])
def test_a_search_large_enough_for_marks_to_collide_equals_the_torch_ops(sets):
    subject = CacheSearch(200_000, sets)
    cached = torch.isin(subject.indices, subject.cache._stages.tags)
    assert subject.cache.find_uncached(subject.indices, cap=3).equal(~cached)
    assert subject.ours().long().equal(subject.torch_ops())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.tensor([[1, 10]]),), "Index 10, at position 1"),
        ((torch.tensor([[-1, 2]]),), "Index -1, at position 0"),
        ((torch.tensor([[1.0]]),), "int32 or int64"),
        (([[1]],), "must be a tensor"),
        ((torch.tensor([1, 2]),), "no offsets"),
        ((torch.tensor([1, 2]), torch.tensor([0, 3])), "offsets must start at 0"),
    ],
)
def test_a_refused_batch_changes_nothing(arguments, words):
    cache = EmbeddingCache(torch.ones(10, 2), 1)
    with pytest.raises(ks.KernelscopeError, match=words):
        cache.prefetch(*arguments)
    assert cache.counters == (0, 0, 0, 0)
    assert cache.find_uncached(torch.arange(10)).all()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_an_empty_batch_pools_to_zeros_and_updates_nothing(shape):
    table = torch.ones(10, 2)
    cache = EmbeddingCache(table, 1)
    batch = cache.prefetch(torch.zeros(shape, dtype=torch.int64))
    assert cache.forward(batch).equal(torch.zeros(shape[0], 2))
    cache.update(batch, torch.ones(shape[0], 2), 0.1)
    cache.flush()
    assert table.equal(torch.ones(10, 2))


def test_a_batch_ends_once():
    cache = EmbeddingCache(torch.ones(10, 2), 1)
    cache.release(batch := cache.prefetch(torch.tensor([[1]])))
    with pytest.raises(ks.KernelscopeError, match="was ended"):
        cache.update(batch, torch.ones(1, 2), 0.1)


@pytest.mark.slow
def test_the_triton_kernel_matches_the_model_in_the_interpreter_and_its_results_are_saved():
    code = """
import sys
for name in ("IPython", "matplotlib", "papermill"):
    sys.modules[name] = None
from kernelscope.frontends.gpu import self_test
self_test.run(quick=True, device="cpu").save("gpu.json")
"""
    done = python(code, env={**os.environ, "TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr
    checks, *measurements = ks.load("gpu.json").parts
    assert [row["outcome"] for row in checks.rows] == ["passed"] * 6
    assert [item.what for item in checks.untested] == ["a real GPU"]
    assert [part.investigation for part in measurements] == ["measure_overlap", "measure_overlap", "cache_hit_rates"]


@pytest.mark.slow
def test_the_triton_kernel_compiles_for_sm_90(tmp_path):
    code = """
import triton
from triton.backends.compiler import GPUTarget
from kernelscope.kernels.embedding_cache import triton_kernels as source
types = ["*i64", "*i32", "*i32", "*i64", "*i64", "i32", "i32", "i32", "constexpr", "constexpr"]
signature = dict(zip(source.find_kernel.arg_names, types, strict=True))
program = triton.compiler.ASTSource(source.find_kernel, signature, {"BLOCK": source.INDICES_PER_BLOCK, "WAYS": 32})
built = triton.compile(program, target=GPUTarget("cuda", 90, 32), options={"num_warps": source.WARPS})
assert ".target sm_90" in built.asm["ptx"] and built.asm["cubin"].startswith(b"\\x7fELF")
"""
    done = python(code, env={**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_checks_pass_on_a_gpu():
    done = python("from kernelscope.frontends.cli import main; main(['gpu', '--quick'])")
    assert done.returncode == 0, done.stdout + done.stderr
