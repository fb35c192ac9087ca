"""Qwen3.5's MTP head as a direct formula over transformers' layer, which has no class for the whole head."""

from copy import deepcopy

import torch
from torch import nn


class ReferenceHead(nn.Module):
    """A head for transformers' `model`. Its parameters have their published names, less "mtp."."""

    def __init__(self, model):
        super().__init__()
        config = deepcopy(model.config)
        config.layer_types = ["full_attention"]
        config.num_hidden_layers = config.vocab_size = 1
        config.pad_token_id = None
        decoder = type(model.model)(config)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding = deepcopy(decoder.norm)
        self.pre_fc_norm_hidden = deepcopy(decoder.norm)
        self.layers = decoder.layers
        self.norm = decoder.norm
        self.rotary_emb = decoder.rotary_emb

    def forward(self, embedded, hidden):
        """Normed states [batch, tokens, hidden], from token t + 1's embedding and token t's final state."""
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        batch, length, _ = x.shape
        angles = self.rotary_emb(x, torch.arange(length, device=x.device).expand(3, batch, length))
        causal = x.new_full((length, length), -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=causal))

    def published_tensors(self, *, fused):
        """Qwen3.6 stores the head's experts `fused`, and Qwen3.5 stores each matrix by itself."""
        tensors = {f"mtp.{name}": weight for name, weight in self.state_dict().items()}
        stem = "mtp.layers.0.mlp.experts"
        if not fused and f"{stem}.down_proj" in tensors:
            gate, up = tensors.pop(f"{stem}.gate_up_proj").chunk(2, 1)
            for kind, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{stem}.down_proj")}.items():
                tensors |= {f"{stem}.{i}.{kind}_proj.weight": each.clone() for i, each in enumerate(stack)}
        return tensors
