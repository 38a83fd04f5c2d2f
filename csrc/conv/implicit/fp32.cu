#include "conv/implicit/tiles.cuh"

template struct hpc::conv::portable::Passes<float>;
