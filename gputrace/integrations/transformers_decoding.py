"""Count the steps and tokens of one of transformers' decoding loops. A tensor on a device gives only its shape."""

from sys import modules
from typing import Any

from gputrace.integrations import api

_UNSURE = "gputrace.may_count_padding"


def is_on_host(value: Any) -> bool:
    """Whether it is a tensor whose data can be read with no wait. A subclass may be fake, or spread over devices."""
    return type(value) is modules["torch"].Tensor and value.is_cpu


def is_token_ids(value: Any) -> bool:
    return isinstance(value, modules["torch"].Tensor) and value.ndim == 2 and not value.is_floating_point()


class Decoding:
    """One loop. A step is an iteration up to its stopping criteria, and gives its tokens once the host has them."""

    def __init__(
        self, call: api.GenerateCall, stream: object, ids: Any, options: dict[str, Any], has_drafts: bool
    ) -> None:
        self._call, self._stream, self._has_drafts = call, stream, has_drafts
        self._config = config = options["generation_config"]
        self._rows, self._prompt_length = ids.shape[:2]
        self._length = self._prompt_length
        self._beams = config.num_beams or 1
        self._copies = max(self._beams, config.num_return_sequences or 1)  # rows for each prompt
        self._returned = self._rows // self._copies * (config.num_return_sequences or 1)
        self._is_running = [True] * self._returned
        self._can_stop_early = any(
            type(criterion).__name__ not in ("MaxLengthCriteria", "MaxTimeCriteria")
            for criterion in options["stopping_criteria"]
        )
        self._is_streamed = options.get("streamer") is not None
        self._step: api.Span | None = None
        self._is_in_step = False
        self._steps = 0
        self._produced: list[int] | None = None  # by the latest step, for each row
        self._held_back: list[int] | None = None  # by the step before, where the host runs a step ahead

    def begin(self, encoder_input: object, options: dict[str, Any]) -> None:
        """Count the prompt, and enter the step that processes it."""
        embeds = options.get("inputs_embeds")
        length = self._length if embeds is None else embeds.shape[1]
        prompt: Any = encoder_input if is_token_ids(encoder_input) else None
        tokens = [length if prompt is None else prompt.shape[1]] * (self._rows // self._copies)
        mask: Any = options.get("attention_mask")
        if mask is not None and mask.ndim == 2 and (encoder_input is None or mask.shape[1] == tokens[0]):
            if is_on_host(mask):
                tokens = mask[:: self._copies].count_nonzero(dim=1).tolist()
            else:
                self._call.describe({_UNSURE: True})
        self._call.add_input(tokens)
        self._enter(length if encoder_input is None else self._length)

    def _enter(self, length: int) -> None:
        self._is_in_step, self._step = True, self._call.begin_step([length] * self._rows, self._stream)

    def next_step(self, goes_on: bool) -> None:
        """The loop is at its top, so it has read whether the last step finished it."""
        if self._has_drafts and self._produced:
            self._length += self._produced[0]
            self._leave(None)
        self._give(self._produced)
        self._produced = None
        if goes_on and not self._is_in_step:
            self._enter(1)

    def _give(self, tokens: list[int] | None) -> None:
        if tokens:
            self._call.add_output(tokens)

    def end_step(self, ids: Any) -> bool:
        """The stopping criteria are about to see the step's tokens. Returns whether that ends the step."""
        if not self._is_in_step:
            return False
        if self._has_drafts:  # older versions show them the drafts first, so only the last call of a step counts
            self._produced = [ids.shape[1] - self._length]
            return False
        new, self._length = ids.shape[1] - self._length, ids.shape[1]
        self._produced = [new * is_running for is_running in self._is_running]
        self._steps += 1
        self._leave(None)
        return True

    def _leave(self, error: BaseException | None) -> None:
        step, self._step, self._is_in_step = self._step, None, False
        if step is not None:
            step.leave(error)

    def note_stopped(self, is_done: Any) -> None:
        """Note the criteria's verdict. A row that has stopped is only padded from then on."""
        if self._returned == 1 or self._beams > 1 or not self._can_stop_early:
            return
        if is_on_host(is_done):
            self._is_running = [was and not now for was, now in zip(self._is_running, is_done.tolist(), strict=True)]
        elif self._steps == 1:
            self._call.describe({_UNSURE: True})

    def defer(self, is_undone: bool) -> None:
        """The host has waited for the step before, and not for this one, which may turn out to be one too many."""
        if self._steps > 1 or not self._is_streamed:  # a streamer's first token is waited for
            self._give(self._held_back)
            self._held_back, self._produced = None if is_undone else self._produced, None

    def end(self, result: Any, error: BaseException | None) -> None:
        self._leave(error)
        if error is None:
            self._give(self._held_back or self._produced)
            if self._beams > 1:
                lengths = self._lengths(getattr(result, "sequences", result))
                self._call.add_output([length - self._steps for length in lengths], is_correction=True)

    def _lengths(self, sequences: Any) -> list[int]:
        """How many tokens each beam that is returned has. The search may have gone on for longer than any of them."""
        longest, ends = sequences.shape[1] - self._prompt_length, self._config.eos_token_id
        if self._returned == 1 or ends is None:
            return [longest] * self._returned
        if not is_on_host(sequences) or not isinstance(ends, int | list | tuple):
            self._call.describe({_UNSURE: True})
            return [longest] * self._returned
        ends = {ends} if isinstance(ends, int) else set(ends)
        rows = sequences[:, self._prompt_length :].tolist()
        return [next((at for at, token in enumerate(row, 1) if token in ends), longest) for row in rows]
