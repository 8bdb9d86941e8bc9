"""The kernels that a framework launches for an operator, where it is not one fused kernel."""
