"""One MTP step around a decoder layer of transformers, which has no MTP of its own."""

import torch
from torch.nn import functional

from support.glm_reference import Context, build, greedy, read_checkpoint

# What the stock image does on the last pipeline stage, and a draft cache that lacks the prompt.
LAYER_SKIPPED = "layer skipped"
NO_EMBEDDING = "no embedding"
CACHE_LOST = "cache lost"


class Speculator:
    def __init__(self, folder, device, **overrides):
        settings, weights = read_checkpoint(folder)
        settings |= overrides
        prefix = f"model.layers.{settings['num_hidden_layers']}."
        mtp = {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}
        self.enorm, self.hnorm, self.eh_proj = (
            mtp.pop(f"{name}.weight").to(device) for name in ("enorm", "hnorm", "eh_proj")
        )
        self.epsilon = settings["rms_norm_eps"]
        self.target = build(settings, weights, device)
        self.draft = build(
            settings | {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
            {
                "model.norm.weight": mtp.pop("shared_head.norm.weight"),
                **{name: weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")},
                **{f"model.layers.0.{name}": tensor for name, tensor in mtp.items()},
            },
            device,
        )

    def acceptance_lengths(self, prompt, count, defects):
        """The target's tokens, and how many of them an iteration yields under each defect (None: sound)."""
        tokens, states = greedy(self.target, prompt, count)
        return tokens, {
            defect: _tokens_per_iteration(tokens, self._drafts(prompt, tokens, states, defect)) for defect in defects
        }

    def _drafts(self, prompt, tokens, states, defect):
        """Draft i is made once token i is known, and guesses token i + 1."""
        if defect != LAYER_SKIPPED:
            context = Context(self.draft)
            embeddings = context.embed(prompt[1:] + tokens)
            if defect == NO_EMBEDDING:
                noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
                embeddings = noise.to(embeddings)
            joined = torch.cat([self._norm(embeddings, self.enorm), self._norm(states, self.hnorm)], dim=-1)
            inputs = functional.linear(joined, self.eh_proj)
            states = context.extend(inputs[-len(tokens) :] if defect == CACHE_LOST else inputs)
        return self.target.lm_head(states[-len(tokens) :]).argmax(dim=-1).tolist()

    def _norm(self, states, weight):
        return functional.rms_norm(states, weight.shape, weight, self.epsilon)


def _tokens_per_iteration(tokens, drafts):
    known = iterations = 0
    while known + 1 < len(tokens):
        known += 2 if drafts[known] == tokens[known + 1] else 1
        iterations += 1
    return known / iterations
