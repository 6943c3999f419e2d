"""The 3D convolution layer. Its parameters are the same on every platform, whichever algorithm computes it."""

import jax
from flax import linen as nn

from tcgl_jax.ops.dispatch import convolve
from tcgl_jax.ops.geometry import Shape

# PyTorch's default initializer, with which the paper's learning rates were tuned.
_KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Conv3D(nn.Module):
    """A 3D convolution that has float32 parameters and computes in the dtype of its input.

    Both ends of each axis are padded by half the kernel size, as in PyTorch. `SAME` padding differs at stride 2.

    Attributes:
        features: The output channel count.
        kernel_size: The kernel size (T, H, W).
        strides: The strides (T, H, W).
        use_bias: Whether to add a bias.
    """

    features: int
    kernel_size: Shape
    strides: Shape = (1, 1, 1)
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` [N, T, H, W, C] to [N, T', H', W', features]."""
        kernel = self.param("kernel", _KERNEL_INIT, (*self.kernel_size, x.shape[-1], self.features))
        y = convolve(x, kernel.astype(x.dtype), self.strides, is_shape_inference=self.is_initializing())
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype)
        return y
