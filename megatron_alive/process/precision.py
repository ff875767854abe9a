"""Keeps float32 products in float32. NVIDIA's images switch on TF32, which rounds their inputs to ten bits."""


def precision_environment(dtype: str) -> dict[str, str]:
    """Returns the variables for a rank or a server on a GPU. A bfloat16 model has float32 products too."""
    environment = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
    if dtype == "float32":  # Transformer Engine asks cuBLAS for TF32 by itself, and it is Triton's default.
        environment |= {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
    return environment
