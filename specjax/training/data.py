"""From the config's files to a corpus: every row is checked before any answer is generated."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from specjax.checkpoints.chat import template_extras
from specjax.decoding import load
from specjax.models import Decoder
from specjax.prompts import read_rows, refuse_rows
from specjax.report import progress_bar, say
from specjax.sampling import SamplingParams
from specjax.training import format1
from specjax.training.answers import generate_answers
from specjax.training.config import DataFile, TrainConfig
from specjax.training.generation import answer_settings, stated_settings
from specjax.training.hosts import is_leader, wait_for_all
from specjax.training.identity import Digests
from specjax.training.packing import Corpus, Source
from specjax.training.rows import RowEncoder, unused_fields
from specjax.training.storage import AnyPath
from specjax.training.store import Document, TokenStore, writing


class FileStores(NamedTuple):
    """Where one data file's tokens are kept."""

    documents: AnyPath
    prompts: AnyPath
    answers: AnyPath


def prepare_corpus(
    config: TrainConfig,
    digests: Digests,
    target: Decoder,
    check_held: Callable[[], None] = lambda: None,
) -> Corpus:
    """Tokenizes the files and generates missing answers, unless an earlier attempt has."""
    limit, vocab_size = (
        min(config.sequence_length, target.config.max_length),
        target.config.vocab_size,
    )
    encoder = RowEncoder(
        target.info.tokenizer, vocab_size, template_extras(config.chat_template_kwargs)
    )
    plans = [
        _plan(config, file, digest, digests.target, target, limit)
        for file, digest in zip(config.data, digests.data)
    ]
    stores = [store for store, _ in plans]
    if is_leader():
        _tokenize_files(config.data, encoder, limit, stores)
        _mention_other_answers(config.output, stores)
    wait_for_all("tokenized", config.output)

    # Full batches leave no idle arithmetic for drafts.
    engine = functools.cache(lambda: load(target, drafter=None, max_length=limit))
    sources = []
    for file, (store, params) in zip(config.data, plans):
        sources.append(Source(TokenStore(store.documents), file.weight))
        if prompts := TokenStore(store.prompts):
            if not TokenStore.exists(store.answers):
                with progress_bar(f"Answering {file.path.name}", len(prompts)) as advance:
                    generate_answers(
                        engine(), prompts, params, store.answers, vocab_size, check_held, advance
                    )
            sources.append(Source(TokenStore(store.answers), file.weight, file.answers))
    return Corpus(sources, config.sequence_length, config.held_out, config.seed)


def _tokenize_files(
    files: Sequence[DataFile], encoder: RowEncoder, limit: int, stores: Sequence[FileStores]
) -> None:
    faults = []
    for file, store in zip(files, stores):
        if not (TokenStore.exists(store.documents) and TokenStore.exists(store.prompts)):
            try:
                tokenize_file(file, encoder, limit, store)
            except ValueError as error:
                faults.append(str(error))
    if faults:
        raise ValueError("\n".join(faults))


def tokenize_file(file: DataFile, encoder: RowEncoder, limit: int, stores: FileStores) -> None:
    """Stores a file's documents, cut to `limit` tokens, and its prompts that leave room."""
    skipped, cut, lost, count = [], [], 0, 0
    bound = f"{limit:,} tokens (sequence_length, or the target's)"
    with writing(stores.documents) as documents, writing(stores.prompts) as prompts:
        for where, document, is_prompt in _encoded_rows(file, encoder):
            count += 1
            if is_prompt and len(document.token_ids) < limit:
                for _ in range(file.answers):
                    prompts.add(document)
            elif document.loss_mask[1:limit].any():
                documents.add(Document(document.token_ids[:limit], document.loss_mask[:limit]))
                if len(document.token_ids) > limit:
                    cut.append(where)
                    lost += int(document.loss_mask[limit:].sum())
            else:
                skipped.append(where)
        reason = f"no supervised token within {bound}"
        if len(skipped) == count:
            raise ValueError(
                f"{file.path}: every row has {reason}. A row needs an assistant's answer, a 1 in "
                "its `loss_mask`, or a prompt that leaves room for an answer."
            )
    if skipped:
        say(f"Skipped {len(skipped):,} of {count:,} rows with {reason}. First: {skipped[0]}.")
    if cut:
        say(
            f"Cut {len(cut):,} of {count:,} rows to {bound}, which leaves out {lost:,} supervised "
            f"tokens. First: {cut[0]}."
        )


def _encoded_rows(file: DataFile, encoder: RowEncoder) -> Iterator[tuple[str, Document, bool]]:
    """The good rows, and then one error that lists the bad ones."""
    faults, unused = [], dict[str, None]()
    rows = itertools.islice(read_rows(file.path, keep_faults=True), file.max_rows)
    with progress_bar(f"Reading {file.path.name}", file.max_rows) as advance:
        try:
            for count, row in enumerate(rows, 1):
                try:
                    yield row.where, *encoder.encode(row, file.regenerate)
                    unused |= dict.fromkeys(unused_fields(row))
                except ValueError as error:
                    faults.append(str(error))
                advance(count)
        except ValueError as error:
            faults.append(str(error))
    refuse_rows(faults)
    if unused:
        say(f"Training does not use these fields of {file.path.name}: {', '.join(unused):.300}.")


def _plan(
    config: TrainConfig,
    file: DataFile,
    digest: str,
    target_digest: str,
    target: Decoder,
    limit: int,
) -> tuple[FileStores, SamplingParams]:
    """A folder named after all that decides its content, and the settings of its answers."""
    params = answer_settings(config, file, target)
    inputs = {
        "data": digest,
        "selection": file.model_dump(exclude={"path", "weight"}, exclude_defaults=True),
        "target": target_digest,
        "dtype": target.dtype.name,
        "template": config.chat_template_kwargs,
        "generation": stated_settings(config),
        "seed": params.seed,
        "limit": limit,
    } | ({"generation_config": config.generation_config} if config.generation_config else {})
    key = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:16]
    folder = config.output / "data" / key

    as_begun = answer_settings(config, file, target, seed_samples=True)
    stated = stated_settings(config, seed=as_begun.seed)
    if older := format1.adopt(folder, format1.data_key(config, file, digest, stated, limit)):
        folder, params = older, as_begun
    return FileStores(*(folder / f"{name}.tokens" for name in FileStores._fields)), params


def _mention_other_answers(output: AnyPath, stores: Sequence[FileStores]) -> None:
    used = {store.answers.parent.name for store in stores}
    for journal in output.glob("data/*/answers.jsonl"):
        if journal.parent.name not in used:
            say(f"{journal} is of another target, data file or settings. It stays, unused.")
