"""A request's sequences: one for each reply or beam, with what constrains it and reads its text."""

from dataclasses import replace

from jaxllm.engine.beams import BeamSearch
from jaxllm.engine.logits_processor import LogitsProcessor
from jaxllm.engine.sequence import Sequence
from jaxllm.requests.grammar import Constraint
from jaxllm.requests.prepare import RequestBuilder
from jaxllm.requests.request import Request, noise_seed
from jaxllm.text.reply_reader import ReplyReader


class SequenceGroup:
    def __init__(self, request: Request, builder: RequestBuilder) -> None:
        """The request must fit the builder's `max_length`."""
        self.request = request
        options, grammar = request.options, builder.grammar_for(request)
        self.sequences = [_sequence(request, choice, grammar, builder) for choice in range(options.rows)]
        self.choices = self.sequences[: options.n or 1]  # those whose replies were asked for
        if options.num_beams > 1:
            reads_text = options.stop or request.prompt.form.tools
            search = BeamSearch(self.sequences, _reader(request, 0, builder) if reads_text else None)
            for sequence in self.sequences:
                sequence.search = search

    @property
    def first(self) -> Sequence:
        return self.sequences[0]

    @property
    def done(self) -> bool:
        return all(choice.done for choice in self.choices)


def _sequence(request: Request, choice: int, grammar: Constraint | None, builder: RequestBuilder) -> Sequence:
    prompt, options = request.prompt, request.options
    # Far apart, so that one prompt's second reply is not the first reply of the next seed.
    seed = noise_seed(((options.seed or 0) + (choice << 48)) % 2**64, prompt)
    limit = min(options.max_new_tokens, builder.max_length - len(prompt.ids))
    reader = _reader(request, seed, builder)
    processor = _processor(request, limit, grammar, builder)
    if processor and reader:
        processor.open_call(reader.opened_call)
    return Sequence(request, seed, limit, reader, processor)


def _reader(request: Request, seed: int, builder: RequestBuilder) -> ReplyReader | None:
    if not builder.tokenizer:
        return None
    prompt, options = request.prompt, request.options
    skips = prompt.form.hides_special_tokens if options.skip_special_tokens is None else options.skip_special_tokens
    return ReplyReader(
        builder.tokenizer,
        prompt.ids,
        prompt.form,
        stop=options.stop,
        min_tokens=options.min_new_tokens,
        skip_special_tokens=skips,
        id_seed=(seed, prompt.ids),
    )


def _processor(
    request: Request, limit: int, grammar: Constraint | None, builder: RequestBuilder
) -> LogitsProcessor | None:
    prompt, options, rules = request.prompt, request.options, builder.defaults.rules
    if prompt.form.banned_token:
        banned = builder.need_tokenizer().codec.whole_tokens[prompt.form.banned_token]
        rules = replace(rules, bad_words=(*rules.bad_words, (banned,)))
    if not (grammar or (rules and limit) or options.min_new_tokens or options.num_beams > 1):
        return None
    if grammar and (options.is_constrained or prompt.form.must_call):
        return LogitsProcessor(options, request.stop_ids, grammar.fork(), rules, prompt.ids)
    # Such a reply is free, but for the calls that it opens.
    return LogitsProcessor(options, request.stop_ids, None, rules, prompt.ids, calls=grammar)
