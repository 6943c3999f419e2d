"""The TCGL paper's ablations. Any other pretraining config can sweep them too, with `task=sweep`."""

from typing import Any

from ml_collections import ConfigDict

from tcgl_jax.configs import pretrain_paper

# The graph loss is on in the paper's recipe and off in the default recipe, so its ablations must enable it.
_WITH_GRAPHS = {"loss.lambda_graph": 1.0}
_NO_CORRUPTION = _WITH_GRAPHS | {"loss.view1.edge_removal": 0.0, "loss.view1.feature_masking": 0.0}

# The config overrides of each variant, by group name and variant name. `sweep.groups` selects groups.
ABLATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "snippets": {f"snippets_{count}": {"sampling.snippets": count} for count in (2, 3, 4)},
    "frame_sets": {f"frame_sets_{count}": {"sampling.frame_sets": count} for count in (1, 2, 4, 8, 16)},
    "graphs": {
        f"alpha_{alpha:g}_beta_{beta:g}": _WITH_GRAPHS | {"loss.alpha": alpha, "loss.beta": beta}
        for alpha, beta in ((0.0, 0.0), (0.0, 1.0), (1.0, 0.0), (0.1, 1.0), (1.0, 0.1))
    },
    "lambdas": {
        f"{name}_{weight:g}": {f"loss.{name}": weight}
        for name, weight in (("lambda_graph", 0.1), ("lambda_order", 0.1), ("lambda_order", 0.0))
    },
    "head": {"no_gate": {"loss.order_gate": False}},
    "views": {
        "gaussian_noise": _NO_CORRUPTION | {"loss.view1.gaussian_noise": 0.1},
        "edge_removal_only": _WITH_GRAPHS | {"loss.view1.feature_masking": 0.0},
        "node_removal": _NO_CORRUPTION | {"loss.view1.node_removal": 0.2},
    },
    "baseline": {
        "clip_order_only": {
            "loss.lambda_graph": 0.0,
            "loss.lambda_video": 0.0,
            "loss.order_reads_graph": False,
            "loss.order_reads_joins": False,
            "loss.order_gate": False,
        }
    },
    # The default recipe's departures from the paper. A sweep skips any variant that equals its base config.
    "recipe": {
        "motion_input": {"clip.input": "motion"},
        "no_neighbors": {"sampling.neighbor_rate": 0.0},
        "no_histograms": {"model.histogram_features": 0},
        "with_graphs": _WITH_GRAPHS,
        "second_pass": _WITH_GRAPHS | {"loss.intra_reads_map": False},
        "no_joins": {"loss.order_reads_joins": False},
        "video_projection": {"loss.video_projection": True},
        "no_video_contrast": {"loss.lambda_video": 0.0},
    },
}


def get_config() -> ConfigDict:
    """Returns the config that sweeps the paper's pretraining."""
    config = pretrain_paper.get_config()
    config.task = "sweep"
    config.sweep.downstream = "finetune_paper"
    return config
