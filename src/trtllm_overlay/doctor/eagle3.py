"""eagle3-hybrid-kv: the draft's KV cache is sized by the hybrid target's cache manager."""

from .model import Model
from .options import EAGLE3, Options
from .verdict import NEEDS_OPTIONS, State, Verdict, cannot_tell, not_affected

NAME = "eagle3-hybrid-kv"
_ERROR = "is not a supported hybrid Mamba config"


def examine(model: Model | None, options: Options) -> Verdict:
    speculation = options.speculation
    if model and not model.hybrid:
        return not_affected(f"{model.name} is not a hybrid Mamba model.")
    if options.file and (speculation is None or speculation.method != EAGLE3):
        return not_affected("The options do not turn on EAGLE3.")
    if speculation and not speculation.one_model:
        return not_affected("EAGLE3 runs as a second model, whose KV cache is sized correctly.")
    if options.attention_dp:
        return not_affected("Attention DP is on, so the draft has no KV cache of its own to size.")
    if speculation is None:
        subject = f"{model.name} is a hybrid Mamba model, which" if model else "A hybrid Mamba model"
        return cannot_tell(f"{subject} does not start with a one-model EAGLE3 head.", NEEDS_OPTIONS)
    if model is None:
        return cannot_tell(
            "With these options, a hybrid Mamba model (Qwen3.5, Qwen3-Next, a Nemotron hybrid) does not start.",
            "Add --model. Its config.json is enough for this.",
        )
    if options.disaggregated:
        return cannot_tell(
            "The model and its EAGLE3 head meet the bug's conditions, but `cache_transceiver_config` is set. "
            "Upstream's code before rc24 then shares one KV cache, which avoids the bug; the tags may differ.",
            f'Start the worker. If it is affected, it stops with "{_ERROR}".',
        )
    return Verdict(
        State.AFFECTED,
        f"{model.name} is a hybrid Mamba model with a one-model EAGLE3 head, and attention DP is off. "
        f'The server stops while sizing the KV cache, with "{_ERROR}".',
        fix="The overlay sizes the draft's KV cache with the draft's own cache manager.",
        workaround="Set `enable_attention_dp: true`, or remove `speculative_config`.",
    )
