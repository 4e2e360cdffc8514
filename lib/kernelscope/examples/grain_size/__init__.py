"""The story of the notebook `grain_size`: from which size a kernel's threads pay."""

from kernelscope.optimize.grains.grain_map import map_grains as map_grains
