"""Action recognition on one split: its classes, its metrics, and linear probes on frozen embeddings."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.classification.linear_probe import fit_linear_probe, select_penalty
from tcgl_jax.data_pipelines.datasets.dataset import Video, filter_labeled
from tcgl_jax.data_pipelines.sampling.episodes import LabeledVideo
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.loading import export_encoder
from tcgl_jax.encoders.run_loading import PROBE_FILE_NAME
from tcgl_jax.evaluation.classification import compute_accuracies, compute_cross_entropy
from tcgl_jax.reports.scores import Results, to_baseline_results
from tcgl_jax.runtime import hosts
from tcgl_jax.tasks.components.retrieval_scoring import require_labels
from tcgl_jax.tasks.experiment import Experiment, Outcome, count_training_overlap
from tcgl_jax.utils.arrays import LinearHead, compute_logits

_log = logging.getLogger(__name__)

_REPORT_GALLERY_SIZE = 200


def require_classifier_labels(
    config: ConfigDict, train_videos: Sequence[LabeledVideo], test_videos: Sequence[LabeledVideo]
) -> None:
    """Like `require_labels`, but needs no test videos if `data.test_fraction` is 0, which trains on every label."""
    require_labels(config, train_videos, test_videos if config.data.test_fraction else train_videos)


class RecognitionSplit:
    """The labeled videos of an experiment, with the operations that linear probing and fine-tuning share.

    Args:
        experiment: The experiment.

    Attributes:
        experiment: The experiment.
        train: The labeled training videos.
        validation: The validation videos whose class is in `classes`.
        test: The labeled test videos, which can be empty.
        classes: The class names of the training videos, in the order of the classifier's outputs.
        metadata: The metadata for the classifier's checkpoints.

    Raises:
        UserError: If the dataset has too few labels.
    """

    def __init__(self, experiment: Experiment) -> None:
        dataset = experiment.dataset
        require_classifier_labels(experiment.config, dataset.train, dataset.test)
        self.experiment = experiment
        self.train = filter_labeled(dataset.train)
        self.test = filter_labeled(dataset.test)
        # The order ignores case, so that it matches UCF101's class indices.
        class_names = {str(video.label) for video in self.train}
        self.classes = tuple(sorted(class_names, key=lambda name: (name.casefold(), name)))
        self.validation = [video for video in dataset.validation if video.label in self.classes]
        self.metadata = experiment.create_checkpoint_metadata(self.classes)

    def get_label_indices(self, videos: Sequence[Video]) -> np.ndarray:
        """Returns the class index of each video. Other classes get indices past `classes`, so they count as errors."""
        index_by_name: dict[str | None, int] = {name: index for index, name in enumerate(self.classes)}
        return np.array([index_by_name.setdefault(video.label, len(index_by_name)) for video in videos])

    def compute_test_metrics(self, logits: np.ndarray) -> dict[str, float]:
        """Returns the accuracies of `logits` [test videos, classes], or {} if there are no test videos."""
        return compute_accuracies(logits, self.get_label_indices(self.test)) if self.test else {}

    def compute_validation_metrics(self, logits: np.ndarray, videos: Sequence[Video]) -> dict[str, float]:
        """Returns the loss and the top-1 accuracy of `logits` [videos, classes]."""
        labels = self.get_label_indices(videos)
        return {"loss": compute_cross_entropy(logits, labels), "top1": compute_accuracies(logits, labels)["top1"]}

    def select_penalty(self, embeddings: np.ndarray) -> float:
        """Returns the probe's L2 penalty with the lowest validation loss, for `embeddings` [train + validation, D]."""
        labels = self.get_label_indices(self.train + self.validation)
        return select_penalty(embeddings, labels, len(self.classes), len(self.train))

    def fit_probe(self, embeddings: np.ndarray, penalty: float) -> LinearHead:
        """Returns a linear probe with an L2 `penalty`, fitted to `embeddings` [train, D] or [train + validation, D]."""
        labels = self.get_label_indices(self.train + self.validation)[: len(embeddings)]
        return fit_linear_probe(embeddings, labels, len(self.classes), penalty)

    def evaluate_classifier(
        self, classifier: Encoder, gallery: Sequence[Video], embeddings: np.ndarray, extra_results: Results
    ) -> Outcome:
        """Scores a classifier on the test videos.

        The head is linear, so the logits of a video's mean embedding equal the mean of its clips' logits.

        Args:
            classifier: An encoder that has a `head`.
            gallery: The videos among which the report finds nearest neighbors.
            embeddings: [test + gallery, D], with the test videos first.
            extra_results: Results to include, such as a baseline's.

        Returns:
            The outcome of the experiment.
        """
        logits = compute_logits(classifier.head, embeddings[: len(self.test)])
        results: Results = {
            **self.compute_test_metrics(logits),
            **extra_results,
            "videos_evaluated": len(self.test),
            "classes": len(self.classes),
            **count_training_overlap(classifier, self.test),
        }
        return Outcome(
            results,
            classifier,
            self.test,
            gallery,
            embeddings=embeddings if self.test else None,
            predictions=[self.classes[index] for index in logits.argmax(-1)],
            prediction_description="the predicted class",
        )


def _embed_with_frozen_encoder(experiment: Experiment, encoder: Encoder, videos: Sequence[Video]) -> np.ndarray:
    """Returns the embeddings [videos, D] from the `encoder` that fine-tuning started with."""
    if experiment.extracted:  # These features end with the motion features that only the fine-tuned model uses.
        return np.stack([experiment.extracted[video].embedding[: encoder.dimensions] for video in videos])
    (embeddings,) = experiment.embed_videos_with_cache([encoder], videos)
    return embeddings


def _is_clearly_better(is_correct: np.ndarray, is_probe_correct: np.ndarray, extra_gains: Sequence[float]) -> bool:
    """Returns whether a model's accuracy exceeds the probe's by more than one standard error."""
    gains = is_correct.astype(float) - is_probe_correct
    if gains.mean() >= 0:
        gains = np.append(gains, extra_gains)
    return bool(gains.mean() > gains.std() / len(gains) ** 0.5)


def select_fine_tuned_or_probe(
    split: RecognitionSplit,
    tuned_encoder: Encoder,
    embed_fn: Callable[[Sequence[Video]], np.ndarray],
    frozen_encoder: Encoder | None,
    best_step: int,
    extra_gains: Sequence[float] = (),
) -> Outcome:
    """Selects the final model of a fine-tuning run, and scores it on the test videos.

    With `classifier.falls_back`, a linear probe on the frozen encoder is selected and exported to the run directory,
    unless the fine-tuned model is clearly better on the validation videos.

    Args:
        split: The labeled videos.
        tuned_encoder: The fine-tuned encoder, with its head.
        embed_fn: Returns the fine-tuned embeddings [videos, D] of the given videos.
        frozen_encoder: The encoder before fine-tuning, or None if training started from random weights.
        best_step: The step of the fine-tuned checkpoint.
        extra_gains: For other held-out videos, 1 if the model's initialization was correct and the probe was wrong,
            -1 for the reverse, and otherwise 0. They count only if the model is no worse on the validation videos.

    Returns:
        The outcome of the selected model. Its `best_step` is 0 for the probe.
    """
    experiment = split.experiment
    test_count = len(split.test)
    probe_path = experiment.workdir / PROBE_FILE_NAME
    if frozen_encoder and split.validation and experiment.config.classifier.falls_back:
        labeled_videos = split.train + split.validation
        embeddings = _embed_with_frozen_encoder(experiment, frozen_encoder, split.test + labeled_videos)
        test_embeddings, labeled_embeddings = np.split(embeddings, [test_count])
        train_embeddings, validation_embeddings = np.split(labeled_embeddings, [len(split.train)])
        penalty = split.select_penalty(labeled_embeddings)
        comparison_head = split.fit_probe(train_embeddings, penalty)
        final_head = split.fit_probe(labeled_embeddings, penalty)
        baseline = to_baseline_results(
            "linear probe", split.compute_test_metrics(compute_logits(final_head, test_embeddings))
        )

        labels = split.get_label_indices(split.validation)
        is_correct = compute_logits(tuned_encoder.head, embed_fn(split.validation)).argmax(-1) == labels
        is_probe_correct = compute_logits(comparison_head, validation_embeddings).argmax(-1) == labels
        if not _is_clearly_better(is_correct, is_probe_correct, extra_gains):
            _log.info("Fine-tuning did not clearly beat a linear probe on validation, so the run's model is the probe.")
            probe = dataclasses.replace(
                frozen_encoder,
                classes=split.classes,
                head=final_head,
                training_video_ids=tuned_encoder.training_video_ids,
            )
            if hosts.is_primary_host():
                export_encoder(probe, probe_path)
            return split.evaluate_classifier(probe, labeled_videos, embeddings, baseline | {"best_step": 0})
    else:
        class_counts = np.bincount(split.get_label_indices(split.train))
        majority_logits = np.tile(class_counts, (test_count, 1))
        baseline = to_baseline_results("guessing the commonest", split.compute_test_metrics(majority_logits))

    if hosts.is_primary_host():
        probe_path.unlink(missing_ok=True)
    gallery: list[Video] = []
    embeddings = np.empty((0, tuned_encoder.dimensions))
    if split.test:
        gallery = experiment.subsample_videos(split.train)[:_REPORT_GALLERY_SIZE]
        embeddings = embed_fn(split.test + gallery)
    return split.evaluate_classifier(tuned_encoder, gallery, embeddings, baseline | {"best_step": best_step})
