"""The kernels of a layer besides attention: norms, rotation, gated DeltaNet and the experts' moves."""
