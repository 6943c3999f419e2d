"""The registry that maps each value of `model.backbone` to a backbone."""

from collections.abc import Callable, Sequence

from tcgl_jax.models.backbones.base import VideoBackbone
from tcgl_jax.utils.registry import Registry

BackboneFactory = Callable[..., VideoBackbone]

_BACKBONES = Registry[BackboneFactory]("model.backbone", "tcgl_jax.models.backbones")


def register_backbone(name: str, module: BackboneFactory) -> None:
    """Makes a backbone available as `model.backbone=name`. Registering a name again replaces its backbone.

    Args:
        name: The backbone's name. Runs and exported encoders store it, so it must be registered before they are loaded.
        module: A subclass of `VideoBackbone`, or a `functools.partial` that sets the fields which the subclass adds.

    Raises:
        UserError: If `name` is that of a built-in backbone.
    """
    _BACKBONES.register(name, module)


def get_backbone_names() -> list[str]:
    """Returns the names of all registered backbones, in alphabetical order."""
    return list(_BACKBONES.get_entries())


def validate_backbone(name: str, depth: Sequence[int]) -> None:
    """Raises a `UserError` unless `name` is a registered backbone that supports `depth`."""
    _BACKBONES.get_entry(name)(depth=tuple(depth)).validate_depth()


def create_backbone(
    name: str, width: int, depth: Sequence[int], rematerialize: bool = False, histogram_features: int = 0
) -> VideoBackbone:
    """Instantiates a registered backbone.

    Args:
        name: The name under which it was registered.
        width: The channel count of the first layer.
        depth: The block count of each stage.
        rematerialize: Whether the backward pass recomputes each block's activations.
        histogram_features: The size of the histogram view that is appended to the embedding, or 0.

    Returns:
        An unbound Flax module.

    Raises:
        UserError: If `name` is not registered, or if the backbone does not support `depth`.
    """
    validate_backbone(name, depth)
    return _BACKBONES.get_entry(name)(
        width=width, depth=tuple(depth), rematerialize=rematerialize, histogram_features=histogram_features
    )
