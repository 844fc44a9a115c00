"""Train the toy: the GLM-5.3-Flash architecture at 2M parameters, with its MTP layer and a vision tower.

Takes about 35 minutes on two cores, and needs Pillow. Transformers' layers are swapped for faster equivalents.
"""

import argparse
import copy
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer
from transformers.models.glm5_next import modeling_glm5_next as glm

from standins.dialogues import COLORS, TASKS, TOOLS, color, far_recall, greet, prose, repeat, say
from standins.files import write_small_files

SIZE = dict(
    layers=4,
    dense=1,
    heads=2,
    linear_head_dim=64,
    period=2,
    text=dict(
        hidden_size=128,
        intermediate_size=256,
        moe_intermediate_size=64,
        n_routed_experts=8,
        num_experts_per_tok=2,
        q_lora_rank=64,
        kv_lora_rank=128,
        qk_nope_head_dim=64,
        v_head_dim=64,
        index_n_heads=4,
        index_head_dim=64,
    ),
    vision=dict(depth=1, hidden_size=64, num_heads=2, intermediate_size=128, projection_intermediate_size=128),
)


def color_image(name: str) -> Image.Image:
    """Returns an image of a random size in this color, with a random tint and noise."""
    shape = (random.randint(60, 170), random.randint(60, 170), 3)
    noise = np.random.normal(0, 15, 3) + np.random.normal(0, random.uniform(0, 20), shape)
    return Image.fromarray((np.array(COLORS[name]) + noise).clip(0, 255).astype(np.uint8))


def dialogue(task: Callable, tokenizer: Any) -> tuple[str, Image.Image | None]:
    """Returns a dialogue of this task as rendered text, and its image if it has one."""
    name = random.choice(list(COLORS))
    chat = color(name) if task is color else task()
    needed = {call["function"]["name"] for message in chat for call in message.get("tool_calls", ())}
    offered = []
    if needed or random.random() < 0.2:
        offered = list(needed | set(random.sample(TOOLS, random.randint(0, 4))))
    random.shuffle(offered)
    if random.random() < 0.15:
        chat = random.choice([greet, repeat])() + chat
    if random.random() < 0.3:
        chat.insert(0, say("system", prose(12)))
    effort = random.choice(["low", "high", None, None])
    tools = [dict(name=tool) for tool in offered]
    text = tokenizer.apply_chat_template(chat, tools=tools, reasoning_effort=effort, tokenize=False) + "<|user|>"
    return text, color_image(name) if task is color else None


def train_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    split = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(split)
    tokenizer.decoder = decoders.ByteLevel()
    lines = ["Reasoning Effort: Max High Low <tools>name;key;value</tools> What colour is this? I will look.", *TOOLS]
    lines = [*lines, *(f" {c}" for c in COLORS)] * 200
    for task in [t for t in TASKS if t not in (color, far_recall)] * 300:
        lines += [m.get(key, "") for m in task() for key in ("content", "reasoning_content")]
    lines = [line.encode("ascii", "ignore").decode() for line in lines]  # Other scripts stay split into bytes.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=488, initial_alphabet=alphabet))
    return tokenizer


def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
    """Runs the gated delta rule in chunks of 16 tokens, on tensors of [batch, tokens, heads, dim].

    The log decay of a chunk is at most 80 in size, so its exponential still fits float32.
    """
    batch, length, heads, dim = key.shape

    def chunks(x: Tensor) -> Tensor:
        return F.pad(x.transpose(1, 2), (0, 0, 0, -length % 16)).reshape(batch, heads, -1, 16, x.shape[-1])

    q = chunks(glm.l2norm(query) / dim**0.5)  # [batch, heads, chunks, 16, dim], as are k, v and g
    k = chunks(glm.l2norm(key))
    v = chunks(value)
    beta = chunks(beta[..., None])
    g = chunks(g).cumsum(-2)
    total = g[..., -1:, :]
    decay = g.exp()
    # The decay between two tokens of a chunk is split into two factors, each centred so that neither overflows.
    down = (g - total / 2).exp()
    up = (k * (total / 2 - g).exp()).mT
    system = (beta * (k * down) @ up).tril(-1)
    eye = torch.eye(16)
    inverse = torch.linalg.solve_triangular(system, eye.expand_as(system), upper=False, unitriangular=True)
    terms = (
        inverse @ (beta * v),  # u: the values to write, if the state were zero.
        inverse @ (beta * k * decay),  # w: how the state at the chunk's start corrects those values.
        q * decay,  # read: the queries against that state.
        (q * down @ up).tril(),  # local: the attention within the chunk.
        (k * (total - g).exp()).mT,  # write: the keys, decayed to the chunk's end.
        total.exp().mT,  # keep: the decay over the whole chunk.
    )
    state = torch.zeros(batch, heads, dim, dim)
    out = []
    for u, w, read, local, write, keep in zip(*(t.unbind(2) for t in terms), strict=True):
        u = u - w @ state
        out.append(read @ state + local @ u)
        state = keep * state + write @ u
    return torch.cat(out, 2)[:, :, :length].transpose(1, 2), None


def dense_attention(self: nn.Module, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None, None]:
    """Dense attention gives the same result as the sparse layer while the context is within the top-k budget."""
    shape = (*hidden_states.shape[:2], self.num_heads, -1)
    q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states))).view(shape).transpose(1, 2)
    kv = self.kv_b_proj(self.kv_a_layernorm(self.kv_a_proj_with_mqa(hidden_states))).view(shape).transpose(1, 2)
    out = F.scaled_dot_product_attention(q, *kv.chunk(2, -1), is_causal=True)
    return self.o_proj(out.transpose(1, 2).flatten(2)), None, None


@torch.compile(dynamic=True)
def read_streams(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float) -> tuple[Tensor, ...]:
    """Returns a sublayer's input and the mHC gates. `comb` is [4, 4, tokens], so that Sinkhorn's steps vectorise."""
    flat = streams.flatten(1)
    z = (fn @ flat.T) * (flat.square().mean(1) + eps).rsqrt()
    z = torch.cat([part * s for part, s in zip(z.split([4, 4, 16]), scale, strict=True)]) + base[:, None]
    x = ((z[:4].sigmoid() + 1e-6).T[..., None] * streams).sum(1)
    post = 2 * z[4:8].sigmoid().T
    comb = z[8:].view(4, 4, -1)
    return x, post, comb


@torch.compile(dynamic=True)
def write_streams(streams: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return post[..., None] * y[:, None] + sum(comb[:, i, :, None] * streams[:, i, None] for i in range(4))


def decoder_layer(self: nn.Module, streams: Tensor, **_: Any) -> tuple[Tensor, None]:
    shape = streams.shape
    streams = streams.flatten(0, 1)
    sublayers = (
        (self.attn_hc, self.input_layernorm, self.self_attn),
        (self.ffn_hc, self.post_attention_layernorm, self.mlp),
    )
    for hc, norm, sublayer in sublayers:
        x, post, comb = read_streams(streams, hc.fn, hc.scale, hc.base, norm.variance_epsilon)
        comb = comb.softmax(1) + hc.hc_eps
        for step in range(2 * hc.hc_sinkhorn_iters - 1):
            comb = comb / (comb.sum(step % 2, keepdim=True) + hc.hc_eps)
        y = sublayer(norm(x).view(*shape[:2], -1))
        y = y[0] if isinstance(y, tuple) else y
        streams = write_streams(streams, y.flatten(0, 1), post.contiguous(), comb.permute(2, 0, 1).contiguous())
    return streams.view(shape), None


class MTPModule(nn.Module):
    """Predicts token t + 2 from the target model's hidden state at t and the embedding of token t + 1."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.enorm, self.hnorm, self.input_layernorm, self.post_attention_layernorm, norm = (
            glm.Glm5NextTextRMSNorm(hidden, config.rms_norm_eps) for _ in range(5)
        )
        self.shared_head = nn.ModuleDict(dict(norm=norm))
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.self_attn = glm.Glm5NextTextAttention(config, 1)
        self.mlp = glm.Glm5NextTextMoE(config)

    def forward(self, embedding: Tensor, hidden: Tensor) -> Tensor:
        x = self.eh_proj(torch.cat([self.enorm(embedding), self.hnorm(hidden)], -1))
        x = x + self.self_attn(self.input_layernorm(x))[0]
        return self.shared_head.norm(x + self.mlp(self.post_attention_layernorm(x)))


def make_batch(
    task: Callable, tokenizer: Any, processor: Any, model: nn.Module, budget: int = 900
) -> tuple[Tensor, ...]:
    """Returns token ids, their embeddings with images in place, and a mask of the tokens that the assistant writes."""
    rows = []
    images = []
    while len(rows) * max(map(len, rows), default=0) < budget:
        text, image = dialogue(task, tokenizer)
        if image:
            images.append(processor(image, return_tensors="pt"))
            text = text.replace("<|image|>", "<|image|>" * (int(images[-1].image_grid_thw.prod()) // 4))
        rows.append(torch.tensor(tokenizer.encode(text)))
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=tokenizer.pad_token_id)
    opens, *closes = tokenizer.convert_tokens_to_ids(["<think>", "<|user|>", "<|observation|>"])
    positions = torch.arange(ids.shape[1])
    last_open = torch.where(ids == opens, positions, 0).cummax(1)[0]
    last_close = torch.where(torch.isin(ids, torch.tensor(closes)), positions, 0).cummax(1)[0]
    inside = last_open > last_close
    embeddings = model.get_input_embeddings()(ids)
    if images:
        pixels, grids = (torch.cat([p[key] for p in images]) for key in ("pixel_values", "image_grid_thw"))
        image_embeddings = model.model.visual(pixels, grid_thw=grids).pooler_output
        embeddings = embeddings.masked_scatter((ids == model.config.image_token_id)[..., None], image_embeddings)
    return ids, embeddings, F.pad(inside, (1, -1))


def initialize(modules: nn.Module) -> None:
    for name, p in modules.named_parameters():
        if name.endswith("dt_bias"):
            p.data.uniform_(-8, 0)
        elif name.endswith("_hc.scale"):
            p.data.fill_(0.1)
        elif name.endswith("_hc.base"):
            p.data.normal_(0, 0.3)[8:] += 3 * torch.eye(4).flatten()
        elif "embed_tokens" in name:
            p.data.normal_(0, 1)
        elif p.ndim > 1 and "visual" not in name:
            p.data.normal_(0, (0.5 if "o_proj" in name or "down_proj" in name else 1) / p.shape[-1] ** 0.5)


def save(model: nn.Module, draft: nn.Module, out: Path) -> None:
    """Write one BF16 file under the released tensor names, with the MTP layer after the last decoder layer."""
    scratch = out / "scratch"
    model.save_pretrained(scratch)
    tensors = load_file(scratch / "model.safetensors")
    prefix = f"model.language_model.layers.{SIZE['layers']}."
    for name, t in draft.state_dict().items():
        if name.startswith("mlp.experts."):
            kinds = ("gate_proj", "up_proj") if "gate_up" in name else ("down_proj",)
            for e, expert in enumerate(t):
                for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                    tensors[f"{prefix}mlp.experts.{e}.{kind}.weight"] = part
        else:
            tensors[prefix + name] = t
    float32_suffixes = ("A_log", "dt_bias", "_base", "_scale", "correction_bias")
    tensors = {
        n: (t if n.endswith(float32_suffixes) else t.bfloat16()).clone().contiguous() for n, t in tensors.items()
    }
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    for file in scratch.iterdir():
        file.unlink()
    scratch.rmdir()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=7000)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    write_small_files(SIZE, train_tokenizer(), args.out)
    tokenizer = AutoTokenizer.from_pretrained(args.out)
    processor = AutoImageProcessor.from_pretrained(args.out)
    glm.chunk_kimi_delta_attention = delta_rule
    glm.Glm5NextTextAttention.forward = dense_attention
    glm.Glm5NextTextDecoderLayer.forward = decoder_layer
    model = glm.Glm5NextForConditionalGeneration(AutoConfig.from_pretrained(args.out)).float()
    draft = MTPModule(copy.deepcopy(model.config.text_config))
    everything = nn.ModuleList([model, draft])
    initialize(everything)
    optimizer = torch.optim.AdamW(everything.parameters(), betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    started = time.time()
    recent_losses = {}
    for step in range(args.steps):
        optimizer.param_groups[0]["lr"] = 2e-3 * min(
            (step + 1) / 100, 0.51 + 0.5 * math.cos(math.pi * step / args.steps)
        )
        task = random.choices(list(TASKS), list(TASKS.values()))[0]
        ids, embeddings, written = make_batch(task, tokenizer, processor, model)
        hidden = model.model.language_model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
        losses = []
        for ahead in (1, 2):
            if ahead == 2:
                hidden = draft(embeddings[:, 1:], hidden[:, :-1])
            mask = written[:, ahead:]
            losses.append(F.cross_entropy(model.lm_head(hidden[:, :-1][mask]), ids[:, ahead:][mask]))
        optimizer.zero_grad()
        (losses[0] + 0.3 * losses[1]).backward()
        nn.utils.clip_grad_norm_(everything.parameters(), 1.0)
        optimizer.step()
        recent_losses[task.__name__] = f"{losses[0].item():.3f}"
        if step % 100 == 0:
            print(step, f"{time.time() - started:.0f}s", f"draft {losses[1].item():.3f}", recent_losses, flush=True)
        if step % 1000 == 999:
            save(model, draft, args.out)
    save(model, draft, args.out)


if __name__ == "__main__":
    main()
