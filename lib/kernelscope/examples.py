"""The built-in subjects that the notebooks study. docs/api.md lists them."""

from kernelscope.investigations.atlas.survey import QUICK_SLICE as QUICK_OPERATORS
from kernelscope.investigations.atlas.survey import survey as atlas
from kernelscope.subjects.baddbmm_check import against_torch as baddbmm_against_torch
from kernelscope.subjects.baddbmm_check import check_kernel as baddbmm_against_float64
from kernelscope.subjects.benchmarks.caches import beam_steps as benchmark_beam_steps
from kernelscope.subjects.benchmarks.caches import searches as benchmark_cache_searches
from kernelscope.subjects.benchmarks.growth import growth as benchmark_growth
from kernelscope.subjects.benchmarks.preprocessing import preprocessing as benchmark_preprocessing
from kernelscope.subjects.benchmarks.products import backward_products as benchmark_backward_products
from kernelscope.subjects.benchmarks.products import large_products as benchmark_large_products
from kernelscope.subjects.benchmarks.products import other_products as benchmark_other_products
from kernelscope.subjects.benchmarks.products import small_products as benchmark_small_products
from kernelscope.subjects.benchmarks.resizes import resizes as benchmark_resizes
from kernelscope.subjects.benchmarks.tuning import picks as benchmark_picks
from kernelscope.subjects.chunk_searches import every_limit as searches_at_every_limit
from kernelscope.subjects.chunk_searches import three_searches
from kernelscope.subjects.chunk_study import AttentionStudy, audit_log
from kernelscope.subjects.grain_map import map_grains
from kernelscope.subjects.grain_rules import GrainStudy
from kernelscope.subjects.memory_formats import kernel_against_torch as resize_against_torch
from kernelscope.subjects.memory_formats import live_ops as ops_in_other_layouts
from kernelscope.subjects.memory_formats import repair_cost as resize_in_each_layout
from kernelscope.subjects.memory_formats import scramble as scrambled_resize
from kernelscope.subjects.memory_formats import views as views_of_an_image
from kernelscope.subjects.models import before_and_after as runs_around_an_edit
from kernelscope.subjects.overlap_study import beside_step as prefetch_beside_step
from kernelscope.subjects.overlap_study import built_in as recommender
from kernelscope.subjects.overlap_study import has_spare_core
from kernelscope.subjects.overlap_study import measured as saved_overlaps
from kernelscope.subjects.overlap_study import with_spare_core as prefetch_with_spare_core
from kernelscope.subjects.skipped_steps import decisions as decoder_steps
from kernelscope.subjects.skipping_costs import cache_upkeep, identity_test
from kernelscope.subjects.skipping_costs import live_ops as ops_on_empty_inputs
from kernelscope.subjects.torch_ops import bmm, thread_cases
from kernelscope.views.layout_figures import photograph

__all__ = [
    "QUICK_OPERATORS",
    "AttentionStudy",
    "GrainStudy",
    "atlas",
    "audit_log",
    "baddbmm_against_float64",
    "baddbmm_against_torch",
    "benchmark_backward_products",
    "benchmark_beam_steps",
    "benchmark_cache_searches",
    "benchmark_growth",
    "benchmark_large_products",
    "benchmark_other_products",
    "benchmark_picks",
    "benchmark_preprocessing",
    "benchmark_resizes",
    "benchmark_small_products",
    "bmm",
    "cache_upkeep",
    "decoder_steps",
    "has_spare_core",
    "identity_test",
    "map_grains",
    "ops_in_other_layouts",
    "ops_on_empty_inputs",
    "photograph",
    "prefetch_beside_step",
    "prefetch_with_spare_core",
    "recommender",
    "resize_against_torch",
    "resize_in_each_layout",
    "runs_around_an_edit",
    "saved_overlaps",
    "scrambled_resize",
    "searches_at_every_limit",
    "thread_cases",
    "three_searches",
    "views_of_an_image",
]
