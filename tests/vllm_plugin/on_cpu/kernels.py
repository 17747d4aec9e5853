"""What GPT-2 with greedy sampling needs of vLLM's CPU kernels, in plain torch.

`rows` gives each request of a batch its row in the runner's tables, and `starts` its first token.
"""

import itertools

import torch


def _requests(rows, starts):
    bounds = itertools.pairwise(starts.tolist())
    return [(index, row, *next(bounds)) for index, row in enumerate(rows.tolist())]


def gather_block_table_cpu(table, output, rows, block_counts, _):
    for index, row in enumerate(rows.tolist()):
        output[index, : block_counts[row]] = table[row, : block_counts[row]]


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, is_on, padding):
    slots.fill_(padding)
    for _, row, start, end in _requests(rows, starts) if is_on else ():
        own = positions[start:end]
        slots[start:end] = table[row, own // block_size].long() * block_size + own % block_size


def prepare_prefill_inputs_cpu(inputs, _, rows, starts, tokens, prompt_lengths, computed):
    for _, row, start, end in _requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[start:end] = tokens[row, computed[row] : computed[row] + end - start]


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for index, row, start, end in _requests(rows, starts):
        lengths[index] = computed[row] + end - start
        positions[start:end] = torch.arange(computed[row], lengths[index])


def combine_sampled_and_draft_tokens_cpu(
    inputs, rows, sampled, starts, lengths, prompt_lengths, *_
):
    for index, row, _, end in _requests(rows, starts):
        if lengths[index] > prompt_lengths[row]:
            inputs[end - 1] = sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


def post_update_cpu(rows, computed, last, _, sampled, counts, rejected, starts, tokens, lengths):
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[index, : counts[index]].tolist():
            tokens[row, lengths[row]] = last[row] = token
            lengths[row] += 1
        computed[row] += (0 if starts is None else starts[index + 1] - starts[index]) - rejected[
            index
        ]


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    (used,) = torch.where(slots >= 0)
    blocks, offsets = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[used], value[used]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for index, (start, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        length = int(seq_lens[index])
        blocks = block_table[index, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
