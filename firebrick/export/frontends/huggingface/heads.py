"""The heads that transformers puts on a model: for each, example labels and a loss."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.frontends.huggingface.pooling import pooling_of
from firebrick.runtime.errors import BuildError

Batch = dict[str, Tensor]
Training = tuple[Callable[..., Tensor], Batch, Callable[..., Tensor] | None]
"""A loss, an example batch, and the loss's `batch_weight`."""
_IGNORED = -100
_SCORING_LAYERS = {"ctrl": ("classifier",), "modernbert-decoder": ("head", "drop", "classifier")}


@dataclass(frozen=True)
class Head:
    auto_class: str
    training: Callable[[Any, Batch], Training]  # from the model and predict's example
    label_axis: str | None = None  # the free dimension along the labels' last axis


def _own_loss(model: Any, **batch: Tensor) -> Tensor:
    return model(**batch).loss


def _labelled(labels: Tensor, **inputs: Tensor) -> Tensor:
    return (labels != _IGNORED).sum()


def _labelled_after_the_first(labels: Tensor, **inputs: Tensor) -> Tensor:
    return _labelled(labels[:, 1:])


def _rows(**batch: Tensor) -> Tensor:
    return torch.full((), next(iter(batch.values())).shape[0])


def _answered(start_positions: Tensor, input_ids: Tensor, **others: Tensor) -> Tensor:
    """Counts the rows whose answer starts within the tokens. The loss ignores the others."""
    return (start_positions < input_ids.shape[1]).sum()


def _same_tokens(model: Any, inputs: Batch) -> Training:
    return _own_loss, inputs | {"labels": inputs["input_ids"].clone()}, _labelled


def _next_tokens(model: Any, inputs: Batch) -> Training:
    return _own_loss, inputs | {"labels": inputs["input_ids"].clone()}, _labelled_after_the_first


def _target_tokens(model: Any, inputs: Batch) -> Training:
    # transformers shifts the labels to make the decoder's input.
    batch = {"labels" if name == "decoder_input_ids" else name: x for name, x in inputs.items()}
    return _own_loss, batch, _labelled


def _token_classes(model: Any, inputs: Batch) -> Training:
    labels = torch.randint_like(inputs["input_ids"], model.config.num_labels)
    return _own_loss, inputs | {"labels": labels}, _labelled


def _spans(model: Any, inputs: Batch) -> Training:
    rows, length = inputs["input_ids"].shape
    start, end = torch.randint(length, (2, rows)).sort(0).values
    return _own_loss, inputs | {"start_positions": start, "end_positions": end}, _answered


def _classes(model: Any, inputs: Batch) -> Training:
    rows, count, kind = (
        len(next(iter(inputs.values()))),
        model.config.num_labels,
        model.config.problem_type,
    )
    criterion: Callable[..., Tensor]
    if count > 1 and kind in (None, "single_label_classification"):
        criterion, labels = F.cross_entropy, torch.randint(count, (rows,))
    else:
        several = kind == "multi_label_classification"
        criterion = F.binary_cross_entropy_with_logits if several else F.mse_loss
        labels = torch.rand(rows, count).squeeze(1)

    def loss(model: Any, labels: Tensor, **inputs: Tensor) -> Tensor:
        """The model's own loss, without the data-dependent drop of unlabelled rows in some."""
        return criterion(model(**inputs).logits.squeeze(1), labels)

    return loss, inputs | {"labels": labels}, _labelled if criterion is F.cross_entropy else _rows


def _transcripts(model: Any, inputs: Batch) -> Training:
    rows, samples = inputs["input_values"].shape
    frames, config = int(model._get_feat_extract_output_lengths(samples)), model.config
    # Labels of half the frames' length always fit, even with a blank between each two.
    offsets = torch.randint(1, config.vocab_size, (rows, max(frames // 2, 1)))
    batch = inputs | {"labels": (config.pad_token_id + offsets) % config.vocab_size}
    return _ctc_loss, batch, _rows if config.ctc_loss_reduction == "mean" else None


def _ctc_loss(model: Any, input_values: Tensor, labels: Tensor) -> Tensor:
    """The model's own CTC loss, but on padded labels, so that no shape depends on the data."""
    scores, config = model(input_values).logits.log_softmax(-1).transpose(0, 1), model.config
    return F.ctc_loss(
        scores,
        labels.clamp(min=0),
        torch.full((len(labels),), len(scores)),
        (labels >= 0).sum(1),
        blank=config.pad_token_id,
        reduction=config.ctc_loss_reduction,
        zero_infinity=config.ctc_zero_infinity,
    )


def _pairs(model: Any, inputs: Batch) -> Training:
    if "return_loss" in inspect.signature(model.forward).parameters:
        return _contrastive_loss, inputs, _rows
    if "attention_mask" not in inputs or inputs.keys() & {"pixel_values", "decoder_input_ids"}:
        return no_training(model, inputs)
    pairs = {name: torch.stack([each, each], 1) for name, each in inputs.items()}
    pairs["input_ids"][:, 1] = torch.randint_like(inputs["input_ids"], model.config.vocab_size)
    model.sentence_pooling = pooling_of(model.name_or_path)
    return _similarity_loss, pairs | {"labels": torch.rand(len(pairs["input_ids"]))}, _rows


def _contrastive_loss(model: Any, **batch: Tensor) -> Tensor:
    """The loss of CLIP-like models: each text matches the image in its row, and no other."""
    return model(**batch, return_loss=True).loss


def _similarity_loss(model: Any, labels: Tensor, **pairs: Tensor) -> Tensor:
    """Sentence-BERT's regression: the cosine of two texts' embeddings should be the label."""
    texts = {name: pair.flatten(0, 1) for name, pair in pairs.items()}
    embeddings = model.sentence_pooling(model(**texts).last_hidden_state, texts["attention_mask"])
    first, second = embeddings.unflatten(0, (-1, 2)).unbind(1)
    return F.mse_loss(F.cosine_similarity(first, second), labels)


def no_training(model: Any, inputs: Batch) -> Training:
    raise BuildError(
        f"Firebrick knows no loss for a {type(model).__name__}. Choose a task that has one, such "
        "as image-classification, or load the model and write a Recipe with your own."
    )


def classify_at_last_end_token(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Any:
    """Replaces the forward of BART's classifier, which selects end tokens with no static shape."""
    from transformers.modeling_outputs import Seq2SeqSequenceClassifierOutput

    is_end = input_ids == model.config.eos_token_id
    torch.ops.aten._assert_async.msg(is_end.any(1).all(), "A row has no end token")
    last = (is_end * torch.arange(input_ids.shape[1])).amax(1)
    hidden = model.model(input_ids, attention_mask=attention_mask).last_hidden_state
    logits = model.classification_head(hidden[torch.arange(len(last)), last])
    return Seq2SeqSequenceClassifierOutput(logits=logits)


def scoring_layers(model: Any) -> tuple[str, ...]:
    """The names of the layers that a decoder's classifier applies to its last token, if any."""
    usual = ("score",) if hasattr(model, "score") and not model.config.is_encoder_decoder else ()
    return _SCORING_LAYERS.get(model.config.model_type, usual)


def classify_at_last_token(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    labels: Tensor | None = None,
) -> Any:
    """Replaces the forward of a decoder's classifier, which finds padding only by the pad token.

    This one also uses the attention mask.
    """
    from transformers.loss.loss_utils import ForSequenceClassificationLoss
    from transformers.modeling_outputs import SequenceClassifierOutput

    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    if "position_ids" in inspect.signature(model.base_model.forward).parameters:
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    is_real = mask != 0 if pad is None else (mask != 0) & (input_ids != pad)
    last = (is_real * torch.arange(input_ids.shape[1])).amax(1)
    logits = model.base_model(**inputs)[0][torch.arange(len(last)), last]
    for name in scoring_layers(model):
        logits = getattr(model, name)(logits)
    loss = None if labels is None else ForSequenceClassificationLoss(labels, logits, model.config)
    return SequenceClassifierOutput(loss=loss, logits=logits)


HEADS = {
    "text2text-generation": Head("AutoModelForSeq2SeqLM", _target_tokens, "target_length"),
    "speech-to-text": Head("AutoModelForSpeechSeq2Seq", _target_tokens, "target_length"),
    "fill-mask": Head("AutoModelForMaskedLM", _same_tokens, "length"),
    "text-generation": Head("AutoModelForCausalLM", _next_tokens, "length"),
    "text-classification": Head("AutoModelForSequenceClassification", _classes),
    "token-classification": Head("AutoModelForTokenClassification", _token_classes, "length"),
    "question-answering": Head("AutoModelForQuestionAnswering", _spans),
    "image-classification": Head("AutoModelForImageClassification", _classes),
    "audio-classification": Head("AutoModelForAudioClassification", _classes),
    "ctc": Head("AutoModelForCTC", _transcripts, "transcript_length"),
    "feature-extraction": Head("AutoModel", _pairs),
}
