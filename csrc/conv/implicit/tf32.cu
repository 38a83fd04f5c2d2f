#include "conv/implicit/tiles.cuh"

template struct hpc::conv::portable::Passes<hpc::sm80::tf32>;
