"""The ways in which a peer can run a network: its memory layout, compiler, precision and device."""

import dataclasses

BFLOAT16_TOLERANCE = 3e-2  # The relative error to allow between outputs when either is computed in 16 bits.


@dataclasses.dataclass(frozen=True)
class PeerOptions:
    """How a peer runs its network.

    Attributes:
        mode: "channels-last" or "contiguous" for eager PyTorch in that memory layout, "compiled" for `torch.compile`,
            or "OpenVINO". Any other value labels eager PyTorch.
        use_bfloat16: Whether to compute in bfloat16.
        device: The PyTorch device, "cpu" or "cuda".
    """

    mode: str
    use_bfloat16: bool = False
    device: str = "cpu"

    @property
    def name(self) -> str:
        """The peer's name in results, and for `--skip`."""
        return f"{self.mode} in bfloat16" if self.use_bfloat16 else self.mode

    @property
    def tolerance(self) -> float:
        """The relative error that the peer's precision can cause. OpenVINO chooses bfloat16 by itself."""
        return BFLOAT16_TOLERANCE if self.use_bfloat16 or self.mode == "OpenVINO" else 0.0


def list_peer_options(*modes: str) -> list[PeerOptions]:
    """Returns options for each mode on JAX's device, followed by bfloat16 ones if that is a CPU with bfloat16."""
    from tcgl_jax.runtime import devices, precision  # A peer's process must not import JAX.

    platform = devices.get_platform()
    options = [PeerOptions(mode, device="cuda" if platform == "gpu" else "cpu") for mode in modes]
    if platform == "cpu" and precision.resolve_compute_dtype("auto") != "float32":
        options += [PeerOptions(mode, use_bfloat16=True) for mode in modes]
    return options
