"""The fused engine: a traced right-hand side becomes one C++ or CUDA kernel."""
