"""From the config's files to a corpus: every row is checked before any answer is generated."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from specjax.checkpoints.chat import template_extras
from specjax.decoding import load
from specjax.models import Decoder
from specjax.prompts import read_rows
from specjax.report import progress_bar, say
from specjax.sampling import SamplingParams
from specjax.training.answers import generate_answers
from specjax.training.config import DataFile, TrainConfig
from specjax.training.packing import Corpus, Source
from specjax.training.rows import RowEncoder
from specjax.training.run_folder import is_leader, wait_for_all
from specjax.training.store import Document, TokenStore, writing


class FileStores(NamedTuple):
    """Where one data file's tokens are kept."""

    documents: Path
    prompts: Path
    answers: Path


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ValueError(
            f"cannot read the data file {path}: {error.strerror}. "
            "A relative path is looked up beside the config, then in the working folder."
        ) from None


def prepare_corpus(config: TrainConfig, digests: Sequence[str], target: Decoder) -> Corpus:
    """Tokenizes the files and generates missing answers, unless an earlier attempt has."""
    limit = min(config.sequence_length, target.config.max_length)
    encoder = RowEncoder(
        target.info.tokenizer,
        target.config.vocab_size,
        template_extras(config.chat_template_kwargs),
    )
    settings = [_sampling(config, file, target) for file in config.data]
    stores = [_stores(config, *inputs, limit) for inputs in zip(config.data, digests, settings)]
    for file, store in zip(config.data, stores):
        if is_leader() and not TokenStore.exists(store.documents):
            tokenize_file(file, encoder, limit, store)
    wait_for_all("tokenized")

    # Full batches leave no idle arithmetic for drafts.
    engine = functools.cache(lambda: load(target, drafter=None, max_length=limit))
    sources = []
    for file, store, params in zip(config.data, stores, settings):
        sources.append(Source(TokenStore(store.documents), file.weight))
        if prompts := TokenStore(store.prompts):
            if not TokenStore.exists(store.answers):
                with progress_bar(f"Answering {file.path.name}", len(prompts)) as advance:
                    generate_answers(engine(), prompts, params, store.answers, advance)
            sources.append(Source(TokenStore(store.answers), file.weight, file.answers))
    return Corpus(sources, config.sequence_length, config.held_out, config.seed)


def tokenize_file(file: DataFile, encoder: RowEncoder, limit: int, stores: FileStores) -> None:
    """Stores a file's documents, cut to `limit` tokens, and its prompts that leave room."""
    stores.documents.parent.mkdir(parents=True, exist_ok=True)
    skipped, count = [], 0
    with (
        writing(stores.documents) as documents,
        writing(stores.prompts) as prompts,
        progress_bar(f"Reading {file.path.name}", file.max_rows) as advance,
    ):
        for count, row in enumerate(itertools.islice(read_rows(file.path), file.max_rows), 1):
            document, is_prompt = encoder.encode(row, file.regenerate)
            if is_prompt and len(document.token_ids) < limit:
                for _ in range(file.answers):
                    prompts.add(document)
            elif document.loss_mask[1:limit].any():
                documents.add(Document(document.token_ids[:limit], document.loss_mask[:limit]))
            else:
                skipped.append(row.where)
            advance(count)
        reason = f"no supervised token within {limit:,} tokens (sequence_length, or the target's)"
        if len(skipped) == count:
            raise ValueError(
                f"{file.path}: every row has {reason}. A row needs an assistant's answer, a 1 in "
                "its `loss_mask`, or a prompt that leaves room for an answer."
            )
    if skipped:
        say(f"Skipped {len(skipped):,} of {count:,} rows with {reason}. First: {skipped[0]}.")


def _sampling(config: TrainConfig, file: DataFile, target: Decoder) -> SamplingParams:
    """The settings for a file's answers. They have a seed exactly if they sample."""
    try:
        params = SamplingParams(**config.generation)
        if params.n > 1:
            raise ValueError(f"n is {params.n}; give a data file `answers: {params.n}` instead")
        resolved = dataclasses.replace(params, n=file.answers).resolve(
            target.info.generation_config, target.config.vocab_size
        )
    except ValueError as error:
        raise ValueError(f"generation: {error}") from None
    if not resolved.temperature and file.answers > 1:
        raise ValueError(
            f"{file.path} asks for {file.answers} answers, which would all be the same; "
            "raise generation.temperature above 0"
        )
    seed = config.seed if params.seed is None else params.seed
    return dataclasses.replace(params, seed=seed if resolved.temperature else None)


def _stores(
    config: TrainConfig, file: DataFile, digest: str, params: SamplingParams, limit: int
) -> FileStores:
    """A folder named after all that decides its content."""
    selection = file.model_dump(exclude={"path", "weight"})
    inputs = [digest, selection, config.target, config.chat_template_kwargs, repr(params), limit]
    key = hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:16]
    folder = config.output / "data" / key
    return FileStores(*(folder / f"{name}.tokens" for name in FileStores._fields))
