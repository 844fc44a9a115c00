"""What a front end knows of each worker's prefix cache, for routing requests to where their prefix is.

This knowledge may lag behind the worker. That can cost time, but it never changes a token.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container

from headrace.cache.prefix_cache import KVCacheEvent
from headrace.cache.radix_tree import hash_block, page_key
from headrace.core.state import PAGE_TOKENS
from headrace.core.tokens import TokenView


class BlockHashes:
    """The chained hashes of a prompt's full pages, which name the same pages in every worker's radix tree.

    The prompt's last token is left out, because the worker that samples from it must compute it anyway.
    """

    def __init__(self, keys: TokenView, cache_salt: bytes, prefix: "BlockHashes | None" = None) -> None:
        """`keys` are the tokens as the prefix cache compares them. The pages of `prefix` are not hashed again."""
        self.keys = keys
        self.num_tokens = len(keys) - 1
        # The first hash is that of the tree's root, so `hashes[n]` stands for the first n pages.
        self.hashes: list[int] = prefix.hashes.copy() if prefix else [hash_block(cache_salt, 0)]
        for page in range(len(self.hashes) - 1, self.num_tokens // PAGE_TOKENS):
            key = page_key(keys, page * PAGE_TOKENS, self.num_tokens)
            self.hashes.append(hash_block(key, self.hashes[-1]))

    def num_matching_tokens(self, known_hashes: Container[int]) -> int:
        """Returns the length of the longest prefix of full pages whose hashes are all in `known_hashes`."""
        # A page is known only if all the pages before it are, so a binary search finds the first unknown one.
        pages = range(1, len(self.hashes))
        num_pages = bisect_left(pages, True, key=lambda page: self.hashes[page] not in known_hashes)
        return num_pages * PAGE_TOKENS


class InflightPrefixes:
    """The hashes of the pages that a worker is still computing, and will soon have in its prefix cache.

    A call's choices share one `BlockHashes`, whose pages are counted only once, so many choices cost no more than one.
    """

    def __init__(self) -> None:
        self.pages = Counter[int]()  # For each page's hash, the number of prompts that contain the page.
        self._prompt_of_stage: dict[str, BlockHashes] = {}
        self._num_stages = Counter[BlockHashes]()

    def add(self, stage_id: str, prompt: BlockHashes) -> None:
        self._prompt_of_stage[stage_id] = prompt
        self._num_stages[prompt] += 1
        if self._num_stages[prompt] == 1:
            self.pages.update(prompt.hashes)

    def discard(self, stage_id: str) -> None:
        prompt = self._prompt_of_stage.pop(stage_id, None)
        if prompt is None:
            return
        self._num_stages[prompt] -= 1
        if self._num_stages[prompt] > 0:
            return
        del self._num_stages[prompt]
        for block_hash in prompt.hashes:
            num_other_prompts = self.pages.pop(block_hash) - 1
            if num_other_prompts > 0:
                self.pages[block_hash] = num_other_prompts


class PrefixIndex:
    """The block hashes in one worker's radix tree, kept up to date from that worker's KV cache events."""

    def __init__(self, needs_snapshots: bool) -> None:
        """A model with recurrent state can resume only at a state snapshot. Any other can resume after any page."""
        self._needs_snapshots = needs_snapshots
        self._pages: set[int] = set()
        self._snapshots: set[int] = set()
        # A snapshot may lie in the middle of a page, and its hash then depends on where. So for each parent's hash,
        # this counts the children that have a snapshot by their length in tokens.
        self._snapshot_lengths: dict[int, Counter[int]] = {}

    def apply(self, event: KVCacheEvent) -> None:
        parent_hash, block_hash, num_tokens, holds = event
        if holds == "nothing":
            self._pages.discard(block_hash)
        else:
            self._pages.add(block_hash)

        has_snapshot = holds == "snapshot"
        had_snapshot = block_hash in self._snapshots
        if has_snapshot and not had_snapshot:
            self._snapshots.add(block_hash)
            self._snapshot_lengths.setdefault(parent_hash, Counter())[num_tokens] += 1
        elif had_snapshot and not has_snapshot:
            self._snapshots.remove(block_hash)
            self._snapshot_lengths[parent_hash] -= Counter([num_tokens])
            if not self._snapshot_lengths[parent_hash]:
                del self._snapshot_lengths[parent_hash]

    def num_paged_tokens(self, prompt: BlockHashes) -> int:
        """Returns how many of the prompt's tokens lie in pages that the worker has, and so need not be sent to it."""
        return prompt.num_matching_tokens(self._pages)

    def num_restorable_tokens(self, prompt: BlockHashes) -> int:
        """Returns how many of the prompt's tokens the worker could take from its cache instead of computing them."""
        num_paged = self.num_paged_tokens(prompt)
        if not self._needs_snapshots:
            return self._last_snapshot_in_page(prompt, num_paged) or num_paged
        for page_start in range(num_paged, -1, -PAGE_TOKENS):
            if position := self._last_snapshot_in_page(prompt, page_start):
                return position
        return 0

    def _last_snapshot_in_page(self, prompt: BlockHashes, page_start: int) -> int | None:
        """Returns the position of the prompt's last snapshot in the page that begins at `page_start`, if it has one."""
        parent_hash = prompt.hashes[page_start // PAGE_TOKENS]
        for length in sorted(self._snapshot_lengths.get(parent_hash, ()), reverse=True):
            end = page_start + length
            if end > prompt.num_tokens:
                continue
            if hash_block(page_key(prompt.keys, page_start, end), parent_hash) in self._snapshots:
                return end
        return None
