"""Beam search, with the results of transformers' default settings. Each beam runs in the pages of one sequence."""

import math
from typing import NamedTuple

from jaxllm.engine.logits_processor import LogitsProcessor
from jaxllm.engine.sequence import NOT_FINITE, Scored, Sequence
from jaxllm.errors import JaxLLMError
from jaxllm.text.reply_reader import ReplyReader


class Candidate(NamedTuple):
    score: float
    token: Scored


class Beam(NamedTuple):
    score: float  # the sum over its tokens
    reply: list[Scored]
    processor: LogitsProcessor
    text: ReplyReader | None  # if there are stop strings or calls to look for
    lane: int  # whose pages hold all its tokens but the last


class BeamSearch:
    """The sequences are its lanes. They take their replies, the best first, only when the search ends."""

    def __init__(self, lanes: list[Sequence], text: ReplyReader | None) -> None:
        assert lanes[0].processor
        self.lanes = lanes
        self._options, self._start, self._text = lanes[0].options, lanes[0].processor, text
        self.restart()

    def restart(self) -> None:
        """Begins at the prompt. A search that was preempted finds the same beams again."""
        self._running = {0: Beam(0.0, [], self._start, self._text, 0)}  # by lane
        self._finished: list[Beam] = []
        self._offers: dict[Sequence, list[Candidate]] = {}
        self._moves: list[tuple[Sequence, Sequence]] = []
        for lane in self.lanes:
            lane.processor = self._start

    def take_moves(self) -> list[tuple[Sequence, Sequence]]:
        """Each lane whose pages another is to share from the next step on, and that other lane."""
        moves, self._moves = self._moves, []
        return moves

    def offer(self, lane: Sequence, candidates: list[Candidate]) -> None:
        """Takes a lane's best next tokens. With those of the last lane, the search makes a step."""
        self._offers[lane] = candidates
        if len(self._offers) == len(self.lanes):
            try:
                self._step()
            except Exception as error:  # which concerns no other request
                for each in self.lanes:
                    each.fail(error)
            self._offers = {}

    def _step(self) -> None:
        width, going_on = len(self.lanes), list[Beam]()
        for rank, (score, lane, token) in enumerate(self._ranked()):
            if len(going_on) == width:
                break
            beam = self._continued(lane, token, score)
            if not self._ends(beam):
                going_on.append(beam)
            elif rank < width:  # a lower one is only a reserve for the beams that go on
                self._finished.append(beam)
            elif len(beam.reply) == self.lanes[0].limit:
                break
        self._finished = sorted(self._finished, key=self._final_score, reverse=True)[:width]
        is_full = len(self._finished) == width
        if going_on and not (is_full and self._final_score(going_on[0]) <= self._final_score(self._finished[-1])):
            self._place(going_on)
        else:
            self._finish()

    def _ranked(self) -> list[tuple[float, int, Scored]]:
        ranked = []
        for lane, beam in self._running.items():
            for score, token in self._offers[self.lanes[lane]]:
                if math.isnan(token.logprob):
                    raise JaxLLMError(NOT_FINITE)
                if score > -math.inf:
                    ranked.append((beam.score + score, lane, token))
        return sorted(ranked, key=lambda entry: -entry[0])

    def _continued(self, lane: int, token: Scored, score: float) -> Beam:
        parent = self._running[lane]
        processor, text = parent.processor.fork(), parent.text and parent.text.fork()
        processor.advance(token.id)
        if text:
            text.push(token.id)
            processor.open_call(text.opened_call)
        return Beam(score, [*parent.reply, token], processor, text, lane)

    def _ends(self, beam: Beam) -> bool:
        has_stopped = beam.processor.has_stopped or beam.processor.is_complete or bool(beam.text and beam.text.stopped)
        return has_stopped or len(beam.reply) == self.lanes[0].limit

    def _final_score(self, beam: Beam) -> float:
        return beam.score / len(beam.reply) ** self._options.length_penalty

    def _place(self, beams: list[Beam]) -> None:
        """A beam stays in its parent's lane if it can. So no lane is both copied from and copied to."""
        self._running = {}
        for beam in beams:
            self._running.setdefault(beam.lane, beam)
        free = (lane for lane in range(len(self.lanes)) if lane not in self._running)
        for beam in beams:
            if self._running[beam.lane] is not beam:
                lane = next(free)
                self._running[lane] = beam
                self._moves.append((self.lanes[beam.lane], self.lanes[lane]))
        for lane, beam in self._running.items():
            self.lanes[lane].processor = beam.processor
            self.lanes[lane].take_beam([token.id for token in beam.reply])

    def _finish(self) -> None:
        """If a constraint allows fewer replies than there are lanes, the last one is repeated."""
        if not self._finished:
            raise JaxLLMError("No beam can go on: every token is forbidden.")
        for rank, lane in enumerate(self.lanes):
            lane.num_computed = len(lane.prompt)  # its later pages hold some other beam, so they must not be cached
            lane.take_beam([])
            lane.processor = self._start.fork()
            for token in self._finished[min(rank, len(self._finished) - 1)].reply:
                lane.accept(token)
            assert lane.done
