// nanobind ships its runtime as source, to be built into each extension.
#include "nb_combined.cpp"
