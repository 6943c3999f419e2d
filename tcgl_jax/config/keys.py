"""The default value and the constraints of every config key. `docs/configs.md` explains what each key means."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tcgl_jax.errors import UserError

# The encoder that the commands use by default, for search and for classifying by class names or by examples.
DEFAULT_ENCODERS = {"search": "siglip2+xclip_whole", "names": "siglip2+xclip_whole", "examples": "xclip_whole"}
DTYPES = ("auto", "float32", "bfloat16", "float16")
# The values of `task` in a stored config.json that identify a TARN run, whose model is matcher.safetensors.
EPISODIC_TASKS = ("few_shot", "zero_shot")


class KeySpec(NamedTuple):
    """The default value and the constraints of a config key. Every number must also be finite and >= 0.

    Attributes:
        default: The default value. Overrides are converted to its type.
        choices: The valid values, or empty if any value is valid.
        is_positive: Whether the value must be > 0.
        is_fraction: Whether the value must be <= 1.
        is_regex: Whether the value must be a regular expression.
        can_change: Whether a run can resume with a different value. Paths can change, because the contents of
            their files are compared instead.
        legacy_default: The value that was in effect for runs stored before the key existed, if not `default`.
    """

    default: Any
    choices: tuple[str, ...] = ()
    is_positive: bool = False
    is_fraction: bool = False
    is_regex: bool = False
    can_change: bool = False
    legacy_default: Any = None


def _define_graph_view_keys(section: str, edge_removal: float, feature_masking: float) -> dict[str, KeySpec]:
    """Returns the keys of one corrupted view of a graph, with the given default rates."""
    return {
        f"{section}.edge_removal": KeySpec(edge_removal, is_fraction=True),
        f"{section}.feature_masking": KeySpec(feature_masking, is_fraction=True),
        f"{section}.node_removal": KeySpec(0.0, is_fraction=True),
        f"{section}.gaussian_noise": KeySpec(0.0),
    }


# The task registry validates `task`, and the backbone registry validates `model.backbone` and `model.depth`.
KEYS = {
    "task": KeySpec("pretrain"),
    "seed": KeySpec(0),
    "encoder": KeySpec("", can_change=True),
    "from_scratch": KeySpec(False),
    "dtype": KeySpec("auto", DTYPES, can_change=True),
    # The videos and their splits.
    "data.path": KeySpec("", can_change=True),
    "data.splits": KeySpec("", can_change=True),
    "data.exclude": KeySpec("", can_change=True),
    "data.split_number": KeySpec(1),
    "data.cache": KeySpec("", can_change=True),
    "data.generated_videos": KeySpec(0),
    "data.split_seed": KeySpec(0),
    "data.segment_frames": KeySpec(250, is_positive=True),
    "data.test_fraction": KeySpec(0.2, is_fraction=True),
    "data.validation_fraction": KeySpec(0.1, is_fraction=True),
    "data.validation_videos": KeySpec(800),
    # The backbone and its input. These two sections define an encoder, and are stored with its weights.
    "model.backbone": KeySpec("r3d"),
    "model.width": KeySpec(64),
    "model.depth": KeySpec((1, 1, 1, 1)),
    "model.region_size": KeySpec(0),
    "model.histogram_features": KeySpec(0),
    "clip.frames": KeySpec(16, is_positive=True),
    "clip.size": KeySpec(112, is_positive=True),
    "clip.input": KeySpec("flow", ("motion", "flow", "region_flow", "rgb", "kinetics"), legacy_default="motion"),
    "clip.frame_rate": KeySpec(25.0),
    "clip.short_side": KeySpec(128, is_positive=True),
    "clip.squash_width": KeySpec(0),
    # TCGL's snippet tuples.
    "sampling.tuples": KeySpec(2, is_positive=True),
    "sampling.snippets": KeySpec(3),
    "sampling.snippet_frames": KeySpec(0),
    "sampling.interval": KeySpec(8),
    "sampling.frame_sets": KeySpec(4, is_positive=True),
    "sampling.neighbor_rate": KeySpec(0.0, is_fraction=True),
    # Data augmentation.
    "augment.crop": KeySpec("resized", ("resized", "fixed")),
    "augment.smallest_crop": KeySpec(0.52, is_positive=True, is_fraction=True),
    "augment.flip": KeySpec(False, legacy_default=True),
    "augment.colour_jitter": KeySpec(0.4, is_fraction=True),
    "augment.gray_rate": KeySpec(0.2, is_fraction=True),
    # TCGL's objective.
    "loss.alpha": KeySpec(1.0),
    "loss.beta": KeySpec(1.0),
    "loss.lambda_graph": KeySpec(1.0),
    "loss.lambda_order": KeySpec(1.0),
    "loss.lambda_video": KeySpec(2.0),
    "loss.graph_temperature": KeySpec(0.5, is_positive=True),
    "loss.video_temperature": KeySpec(0.1, is_positive=True, legacy_default=0.15),
    "loss.video_projection": KeySpec(False, legacy_default=True),
    "loss.intra_reads_map": KeySpec(True, legacy_default=False),
    "loss.order_reads_graph": KeySpec(False),
    "loss.order_reads_joins": KeySpec(True, legacy_default=False),
    "loss.order_gate": KeySpec(True),
    "loss.dropout": KeySpec(0.1, is_fraction=True),
    **_define_graph_view_keys("loss.view1", edge_removal=0.2, feature_masking=0.1),
    **_define_graph_view_keys("loss.view2", edge_removal=0.0, feature_masking=0.0),
    # Supervised fine-tuning.
    "classifier.dropout": KeySpec(0.2, is_fraction=True),
    "classifier.label_smoothing": KeySpec(0.1, is_fraction=True),
    "classifier.blocks": KeySpec(2),
    "classifier.falls_back": KeySpec(True, can_change=True),
    # The adapter of a frozen encoder, and the graph that it is trained on.
    "adapt.motion": KeySpec(False),
    "adapt.motion_steps": KeySpec(0),
    "adapt.max_segments": KeySpec(20_000, is_positive=True),
    "adapt.neighbours": KeySpec(0),
    "adapt.across_videos": KeySpec(True),
    "adapt.along_time": KeySpec(True),
    "adapt.frame_graph": KeySpec(False),
    "adapt.edge_removal": KeySpec(0.2, is_fraction=True),
    "adapt.feature_masking": KeySpec(0.2, is_fraction=True),
    "adapt.width": KeySpec(256, is_positive=True),
    "adapt.temperature": KeySpec(0.3, is_positive=True),
    "adapt.anchoring": KeySpec(4.0),
    "adapt.lambda_order": KeySpec(0.0),
    # Episodes, class splits and the TARN model.
    "episodes.ways": KeySpec(5),
    "episodes.shots": KeySpec(1, is_positive=True),
    "episodes.extra_shots": KeySpec((), can_change=True),
    "episodes.share_groups": KeySpec(False),
    "episodes.validation": KeySpec(500, is_positive=True),
    "episodes.test": KeySpec(2000, is_positive=True, can_change=True),
    "episodes.max_segments": KeySpec(16, is_positive=True),
    "classes.splits": KeySpec(1, is_positive=True, can_change=True),
    "classes.split_file": KeySpec("", can_change=True),
    "classes.unseen": KeySpec(0),
    "classes.vectors": KeySpec("xclip", can_change=True),
    "tarn.corrects": KeySpec(True),
    "tarn.tries_network": KeySpec(False, can_change=True),
    "tarn.embedding": KeySpec("segments", ("segments", "frames")),
    "tarn.matching": KeySpec("aligned", ("aligned", "attended", "single")),
    "tarn.comparison": KeySpec("euccos", ("euccos", "mult", "subt", "nn", "submultnn")),
    "tarn.hidden": KeySpec(64, is_positive=True),
    "tarn.semantic_hidden": KeySpec(256, is_positive=True),
    # The optimizer and the training loop.
    "optimizer.name": KeySpec("muon", ("adamw", "muon", "sgd"), legacy_default="adamw"),
    "optimizer.learning_rate": KeySpec(1e-3),
    "optimizer.weight_decay": KeySpec(0.05),
    "optimizer.momentum": KeySpec(0.9, is_fraction=True),
    "optimizer.schedule": KeySpec("cosine", ("cosine", "step", "constant")),
    "optimizer.warmup_fraction": KeySpec(0.1, is_fraction=True),
    "optimizer.clip_norm": KeySpec(0.0),
    "optimizer.frozen": KeySpec("", is_regex=True),
    "optimizer.slowed": KeySpec("", is_regex=True),
    "optimizer.slowed_factor": KeySpec(0.1),
    "train.epochs": KeySpec(200, can_change=True),
    "train.steps": KeySpec(0, can_change=True),
    "train.batch_size": KeySpec(32, is_positive=True),
    "train.log_every": KeySpec(20, is_positive=True, can_change=True),
    "train.checkpoint_every": KeySpec(1000, is_positive=True, can_change=True),
    "train.accumulation": KeySpec(1, is_positive=True),
    "train.rematerialise": KeySpec(False, can_change=True),
    # Evaluation. The `monitor` keys apply to validation during training.
    "eval.batch_size": KeySpec(8, is_positive=True, can_change=True),
    "eval.clips": KeySpec(10, is_positive=True, can_change=True),
    "eval.monitor_clips": KeySpec(2, is_positive=True, can_change=True),
    "eval.monitor_gallery": KeySpec(2000, is_positive=True, can_change=True),
    "eval.feature": KeySpec("pooled", ("pooled", "map"), can_change=True),
    # Multi-host training.
    "hosts.coordinator": KeySpec("", can_change=True),
    "hosts.count": KeySpec(1, can_change=True),
    "hosts.index": KeySpec(0, can_change=True),
    # Ablation sweeps.
    "sweep.groups": KeySpec("all", can_change=True),
    "sweep.downstream": KeySpec("linear", can_change=True),
}
_BUILTIN_KEY_NAMES = frozenset(KEYS)

# Groups from which a task composes its `config_keys`. Each item is a dotted key or a whole section.
# Every task reads these.
COMMON_KEYS = (
    "task",
    "seed",
    "encoder",
    "from_scratch",
    "dtype",
    "data.path",
    "data.splits",
    "data.exclude",
    "data.split_number",
    "data.cache",
    "data.generated_videos",
    "data.split_seed",
    "model",
    "clip",
    "hosts",
)
# For tasks that hold out videos, rather than classes, and evaluate on them.
HOLDOUT_KEYS = (
    "data.test_fraction",
    "data.validation_fraction",
    "data.validation_videos",
    "eval.batch_size",
    "eval.clips",
)
# For tasks that run the training loop.
TRAINING_KEYS = ("optimizer", "train")
# For tasks that train a backbone on augmented clips.
BACKBONE_TRAINING_KEYS = (
    *TRAINING_KEYS,
    "data.segment_frames",
    "augment",
    "eval.monitor_clips",
    "eval.monitor_gallery",
)


def register_keys(specs: Mapping[str, KeySpec]) -> None:
    """Adds config keys, for a task that is defined outside this package. Call it before loading a config.

    Registering a key again replaces its spec, because a config file or a notebook cell can run more than once.

    Args:
        specs: The default value and constraints of each new key, by dotted name.

    Raises:
        UserError: If a name is that of a built-in key.
    """
    for name in specs:
        if name in _BUILTIN_KEY_NAMES:
            raise UserError(f"The config key {name!r} is built in, and cannot be registered again.")
    KEYS.update(specs)
