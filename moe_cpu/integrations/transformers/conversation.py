"""A chat that streams its answers, and keeps the model's cache from one turn to the next."""

import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2
import torch
from tokenizers.decoders import DecodeStream

# gpt-oss answers in channels, and its template wants only the last one's text back.
_FINAL_CHANNEL = "<|channel|>final<|message|>"


class Answer(NamedTuple):
    text: str
    tokens: int
    is_cut_off: bool  # by the limit on tokens or by Ctrl-C, before the model ended it


class _Streamer:
    """What `generate` hands the prompt and then each new token."""

    def __init__(self, tokenizer: Any, show: Callable[[str], object], ends: list[int]) -> None:
        self._tokenizer, self._show, self._ends = tokenizer.backend_tokenizer, show, ends
        self._decoder = DecodeStream(skip_special_tokens=False)
        self.text = ""
        self.ids: list[int] = []
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 1:
            return
        self.ids.append(token := int(ids))
        if token not in self._ends and (piece := self._decoder.step(self._tokenizer, token)):
            self.text += piece
            self._show(piece)

    def end(self) -> None:
        pass


class Conversation:
    """A model without a chat template continues the text of each question by itself."""

    def __init__(self, model: Any, tokenizer: Any, system: str | None = None) -> None:
        if system and not tokenizer.chat_template:
            raise ValueError("the model has no chat template, so it takes no system message")
        self._model, self._tokenizer = model, tokenizer
        self.messages = [{"role": "system", "content": system}] if system else []
        self._cache: Any = None
        self._cached_ids: list[int] = []
        self._tokens = {"prompt": 0, "decode": 0}
        self._seconds = {"prompt": 0.0, "decode": 0.0}

    def ask(
        self,
        question: str,
        show: Callable[[str], object],
        most_tokens: int,
        temperature: float | None = None,
    ) -> Answer:
        """Calls `show` with each piece of the answer. Ctrl-C ends the answer, not the program."""
        messages = [*self.messages, {"role": "user", "content": question}]
        prompt = self._prompt(messages)
        settings = self._settings(len(prompt), most_tokens, temperature)
        ends = settings.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        cache, reused = self._take_cache(prompt)
        streamer, ids = _Streamer(self._tokenizer, show, ends), torch.tensor([prompt])
        try:
            with torch.inference_mode():
                output = self._model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    generation_config=settings,
                    cache=cache,
                    streamer=streamer,
                )
            self._cache, self._cached_ids = output.cache, prompt + streamer.ids[:-1]
        except KeyboardInterrupt:
            pass  # the cache may be half written, and stays dropped
        if streamer.ids:
            start, first, last = streamer.times[0], streamer.times[1], streamer.times[-1]
            self._count("prompt", len(prompt) - reused, first - start)
            self._count("decode", len(streamer.ids) - 1, last - first)
        text = streamer.text.rpartition(_FINAL_CHANNEL)[2]
        kept = "" if "<|channel|>" in text else text
        self.messages = [*messages, {"role": "assistant", "content": kept}]
        return Answer(text, len(streamer.ids), not streamer.ids or streamer.ids[-1] not in ends)

    def speeds(self) -> dict[str, float | None]:
        """Over all turns. An answer's first token counts as the end of its prompt."""
        return {f"{part}_tokens": count for part, count in self._tokens.items()} | {
            f"{part}_tokens_per_second": count / self._seconds[part] if count else None
            for part, count in self._tokens.items()
        }

    def _count(self, part: str, tokens: int, seconds: float) -> None:
        self._tokens[part] += tokens
        self._seconds[part] += seconds

    def _prompt(self, messages: list[dict[str, str]]) -> list[int]:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            return list(tokenizer(messages[-1]["content"]).input_ids)
        try:
            return list(
                tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template failed: {error}") from None

    def _settings(self, length: int, most_tokens: int, temperature: float | None) -> Any:
        context = self._model.config.max_position_embeddings
        if not 0 < length < context:
            raise ValueError(
                f"the conversation has {length} tokens; the model's context is {context}"
            )
        settings = copy.deepcopy(self._model.generation_config)
        settings.max_new_tokens = min(most_tokens, context - length)
        settings.return_dict_in_generate = True
        if temperature:
            settings.do_sample, settings.temperature = True, temperature
        elif temperature == 0:
            settings.do_sample = False
            settings.temperature = settings.top_k = settings.top_p = settings.min_p = None
        return settings

    def _take_cache(self, prompt: list[int]) -> tuple[Any, int]:
        """The cache and its length, if the prompt continues its tokens.

        It may not: some templates leave out the reasoning of earlier answers.
        """
        cache, ids = self._cache, self._cached_ids
        self._cache, self._cached_ids = None, []
        is_continued = len(ids) < len(prompt) and prompt[: len(ids)] == ids
        return (cache, len(ids)) if is_continued else (None, 0)
