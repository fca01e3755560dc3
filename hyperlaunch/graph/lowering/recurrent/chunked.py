"""The scan in torch's own ops, a chunk of tokens at a time, with its own backward.

Within a chunk, tokens reach each other through matmuls, and only the state goes from chunk to chunk (Dao and
Gu, 2024, arXiv:2405.21060; for the delta rule, Yang et al., 2024, arXiv:2412.06464). It computes in fp32.
Each decay is the exponential of its own sum, never of a difference, so strong decays lose no precision.

Chunks are worked on in blocks, which bounds the memory. Backward keeps only each block's first state.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.graph.lowering.recurrent.inputs import FORGET, ScanInputs, Sequences

# In tokens. Small chunks need less arithmetic, and large ones fewer launches.
CHUNK = {"cpu": 32, "cuda": 128}
BLOCK = {"cpu": 256, "cuda": 1024}
# A decay below this counts as 0. Products of smaller ones would be denormal, which is slow on CPUs.
_LEAST_LOG_DECAY = 0.8 * FORGET


def empty_kept(x: ScanInputs, device: str, ends: tuple[int, ...] | None = None) -> list[Tensor]:
    """[blocks, rows, heads, value width, key width]"""
    num_rows, length, num_heads, width = x.v.shape
    num_blocks = sum(-(-(stop - start) // BLOCK[device]) for start, stop in pairwise(ends or (0, length)))
    return [x.log_decay.new_empty((num_blocks, num_rows, num_heads, width, x.k.shape[3]))]


def forward(
    x: ScanInputs, scale: float, device: str, sequences: Sequences | None = None
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The output, what backward needs, and the sequences' last states if they are continued."""
    output, (first_states,) = x.v.new_empty(x.v.shape), empty_kept(x, device, sequences and sequences.ends)
    places, last_states = iter(first_states), []
    for number, blocks in enumerate(_blocks(x, device, sequences)):
        state = _state_or_zeros(sequences and sequences.first_states, number, first_states[0])
        for tokens in blocks:
            block = _Block(x, scale, tokens, CHUNK[device], next(places).copy_(state))
            block.put(output, block.output())
            state = block.states[-1].view(state.shape).clone()
            del block  # before the next one takes its memory
        if sequences and sequences.are_continued:
            last_states.append(state)
    return output, [first_states], torch.cat(last_states) if last_states else None


def backward(
    x: ScanInputs,
    scale: float,
    device: str,
    kept: list[Tensor],
    of_output: Tensor,
    sequences: Sequences | None = None,
    of_last_states: Tensor | None = None,
) -> tuple[ScanInputs, Tensor]:
    """The gradients of the inputs, and of the sequences' first states."""
    gradients = [each.new_empty(each.shape) for each in x.tensors]
    first_states = list(kept[0])
    of_first_states: list[Tensor] = []
    for number, blocks in reversed(list(enumerate(_blocks(x, device, sequences)))):
        of_state = _state_or_zeros(of_last_states, number, first_states[0])
        for tokens in reversed(blocks):
            block = _Block(x, scale, tokens, CHUNK[device], first_states.pop())
            of_state = block.backward(of_output, of_state, ScanInputs(*gradients))
            del block
        of_first_states.insert(0, of_state)
    return ScanInputs(*gradients), torch.cat(of_first_states)


def _blocks(x: ScanInputs, device: str, sequences: Sequences | None) -> Iterator[list[slice]]:
    """Those of each sequence."""
    for start, stop in pairwise(sequences.ends if sequences else (0, x.v.shape[1])):
        yield [slice(first, min(first + BLOCK[device], stop)) for first in range(start, stop, BLOCK[device])]


def _state_or_zeros(states: Tensor | None, number: int, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if states is None else states[number : number + 1]


class _Block:
    """Some chunks, with the state ahead of each.

    Every tensor begins with [chunks, rows * groups, heads of a group], which comments leave out. Values have
    their tokens last, so that a group's heads are one matrix to its keys. In a matrix of [tokens, tokens],
    the row is the token that writes, and the column the one that reads.
    """

    def __init__(self, x: ScanInputs, scale: float, tokens: slice, size: int, state: Tensor) -> None:
        self.tokens, self.size, self.num_groups, self.scale = tokens, size, x.k.shape[2], scale
        self.dtype = x.log_decay.dtype
        self.q = self.take(x.q, tokens_last=False).mul_(scale)  # [tokens, key width]
        self.k = self.take(x.k, tokens_last=False)
        self.v = self.take(x.v)  # [value width, tokens]
        log_decay = self.take(x.log_decay)  # [1, tokens]
        square = log_decay.expand(-1, -1, -1, size, -1)
        self.decay = _exp(square.triu(1).cumsum_(-1)).triu_()  # [tokens, tokens]
        self.from_start = _exp(log_decay.cumsum(-1))  # [1, tokens]
        self.to_end = self.decay[..., -1:].mT.contiguous()
        self.scores = (self.k @ self.q.mT) * self.decay

        self.is_delta = x.beta is not None
        self.written = self.v  # u
        if x.beta is not None:
            # A token corrects what the state and the earlier tokens say for its key: a triangular system.
            self.beta = self.take(x.beta)
            self.overlaps = ((self.k @ self.k.mT) * self.decay).triu_(1)
            identity = torch.eye(size, dtype=self.dtype, device=state.device)
            self.inverse = torch.linalg.solve_triangular(
                self.overlaps * self.beta, identity, upper=True, unitriangular=True
            )
            self.inverse = F.hardshrink(self.inverse, math.exp(_LEAST_LOG_DECAY))
            self.recalled, self.written = torch.empty_like(self.v), torch.empty_like(self.v)
        self.states = state.new_empty((len(self.v) + 1, *self.v.shape[1:4], self.k.shape[-1]))
        self.states[0] = state.view(self.states.shape[1:])  # [value width, key width]
        self._pass_state_on()

    def _pass_state_on(self) -> None:
        states, keys, over_chunk = self.states, _by_group(self.k), self.from_start[..., -1:]
        if self.is_delta:
            solution = self.inverse * self.beta.mT
        for index in range(len(keys)):
            if self.is_delta:
                torch.bmm(_by_group(states[index]), keys[index].mT, out=_by_group(self.recalled[index]))
                error = torch.addcmul(self.v[index], self.recalled[index], self.from_start[index], value=-1)
                torch.matmul(error, solution[index], out=self.written[index])
            state = torch.mul(states[index], over_chunk[index], out=states[index + 1])
            _by_group(state).baddbmm_(_by_group(self.written[index] * self.to_end[index]), keys[index])

    def output(self) -> Tensor:
        of_state = (_by_group(self.states[:-1]) @ _by_group(self.q).mT).view(self.v.shape)
        return (self.written @ self.scores).addcmul_(of_state, self.from_start)

    def backward(self, of_output: Tensor, of_last_state: Tensor, gradients: ScanInputs) -> Tensor:
        """Writes the block's part of `gradients`, and gives the gradient of its first state."""
        q, k, states, over_chunk = self.q, self.k, self.states[:-1], self.from_start[..., -1:]
        of_output = self.take(of_output)
        of_read = of_output * self.from_start  # of state @ q
        of_states = torch.empty_like(self.states)
        torch.matmul(_by_group(of_read), _by_group(q), out=_by_group(of_states[:-1]))
        of_states[-1] = of_last_state.view(of_states.shape[1:])
        of_written, of_passed_on = of_output @ self.scores.mT, torch.empty_like(self.v)
        if self.is_delta:
            # `of_solved` is that of beta * error, the right side of the triangular system.
            of_solved, of_recalled = torch.empty_like(self.v), torch.empty_like(self.v)
            slope = -self.beta * self.from_start
        for index in reversed(range(len(k))):
            keys, of_next = _by_group(k[index]), of_states[index + 1]
            torch.bmm(_by_group(of_next), keys.mT, out=_by_group(of_passed_on[index]))
            of_written[index].addcmul_(of_passed_on[index], self.to_end[index])
            of_states[index].addcmul_(of_next, over_chunk[index])
            if self.is_delta:
                torch.matmul(of_written[index], self.inverse[index].mT, out=of_solved[index])
                torch.mul(of_solved[index], slope[index], out=of_recalled[index])
                _by_group(of_states[index]).baddbmm_(_by_group(of_recalled[index]), keys)

        # Through the states.
        of_q, passed_on = of_read.mT @ states, self.written * self.to_end
        of_k = (_by_group(passed_on).mT @ _by_group(of_states[1:])).unsqueeze(2)
        of_log_from_start = torch.linalg.vecdot(of_q, q).unsqueeze(-2)
        of_log_from_start[..., -1:] += over_chunk * _dot(states, of_states[1:])
        # Within the chunks.
        of_scores = self.written.mT @ of_output
        of_log_decay = of_scores * self.scores
        of_log_decay[..., -1] += torch.linalg.vecdot(of_passed_on, passed_on, dim=-2)
        of_products = _over_heads(of_scores.mul_(self.decay))
        of_q = _over_heads(of_q).add_(of_products.mT @ k)
        of_k += of_products @ q
        if gradients.beta is not None:
            of_k += (_by_group(of_recalled).mT @ _by_group(states)).unsqueeze(2)
            of_log_from_start += torch.linalg.vecdot(of_recalled, self.recalled, dim=-2).unsqueeze(-2)
            of_system = (self.written.mT @ of_solved).neg_().triu_(1)
            by_beta = of_system * self.overlaps
            of_log_decay.addcmul_(by_beta, self.beta)
            error = torch.addcmul(self.v, self.recalled, self.from_start, value=-1)
            of_beta = error.mul_(of_solved).sum(-2, keepdim=True) + by_beta.sum(-2, keepdim=True)
            self.put(gradients.beta, of_beta)
            of_products = _over_heads(of_system.mul_(self.decay).mul_(self.beta))
            of_k += (of_products + of_products.mT) @ k
            of_written = of_solved.mul_(self.beta)

        # A token's log-decay is in the sum from each earlier token, and from the start, to each later one.
        from_here_on = torch.ones_like(self.decay[0, 0, 0]).tril_()
        of_steps = (of_log_decay @ from_here_on).triu_(1).sum(-2, keepdim=True)
        self.put(gradients.log_decay, of_steps + of_log_from_start @ from_here_on)
        self.put(gradients.q, of_q.mul_(self.scale).mT)
        self.put(gradients.k, of_k.mT)
        self.put(gradients.v, of_written)
        return of_states[0].view(of_last_state.shape).clone()

    def take(self, x: Tensor, tokens_last: bool = True) -> Tensor:
        """A copy of the block's part of x, which is [rows, tokens, heads] or has a width too."""
        x = x[:, self.tokens]
        if padding := -x.shape[1] % self.size:  # tokens that change nothing
            x = F.pad(x, (0, 0) * (x.dim() - 2) + (0, padding))
        chunks = self._as_chunks(x) if tokens_last else self._as_chunks(x).mT
        return chunks.to(self.dtype, memory_format=torch.contiguous_format, copy=True).flatten(1, 2)

    def put(self, whole: Tensor, chunks: Tensor) -> None:
        part = whole[:, self.tokens]
        if part.shape[1] % self.size:
            padded = part.new_empty((len(part), len(chunks) * self.size, *part.shape[2:]))
            self._as_chunks(padded).copy_(chunks.unflatten(1, (len(part), -1)))
            part.copy_(padded[:, : part.shape[1]])
        else:
            self._as_chunks(part).copy_(chunks.unflatten(1, (len(part), -1)))

    def _as_chunks(self, x: Tensor) -> Tensor:
        """A view, as [chunks, rows, groups, heads of a group, width, tokens]."""
        x = x if x.dim() == 4 else x[..., None]
        return x.unflatten(2, (self.num_groups, -1)).unflatten(1, (-1, self.size)).permute(1, 0, 3, 4, 5, 2)


def _exp(log_decay: Tensor) -> Tensor:
    return torch.threshold_(log_decay, _LEAST_LOG_DECAY, -math.inf).exp_()


def _by_group(x: Tensor) -> Tensor:
    """A view in which the matrices of a group's heads are stacked into one."""
    return x.flatten(-3, -2)


def _over_heads(x: Tensor) -> Tensor:
    return x.sum(2, keepdim=True) if x.shape[2] > 1 else x


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Of whole matrices, as [1, 1], without a temporary of their size."""
    return a.flatten(-2).unsqueeze(-2) @ b.flatten(-2).unsqueeze(-1)
