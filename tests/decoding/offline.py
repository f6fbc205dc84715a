"""The engine's own programs, lowered for devices that need not be present."""

from specjax.decoding.budget import Budget, Load
from specjax.decoding.programs import Programs
from specjax.decoding.sizes import EngineSettings, size_engine
from specjax.drafters import DrafterOptions, as_proposer
from specjax.sampling import SamplingBatch, SamplingParams


def lower_step(model, drafter, *, kind="decode", rows=1, sampling=None, **options):
    """The step that an engine would choose for this load. `model` is abstract and has a mesh."""
    settings = EngineSettings(**options)
    fixed = settings.draft_tokens is not None
    bound = DrafterOptions(fixed_budget=fixed, chains=settings.verifier in ("rejection", "block"))
    drafter = drafter and as_proposer(drafter).bind(model, bound)
    sizes = size_engine(model, drafter, settings)
    params = SamplingParams(**sampling or {}).resolve({}, model.config.vocab_size)
    request = SamplingBatch.for_request(params, prompt_length=1, max_length=sizes.max_length)
    needs = request.needs(prompt_logprobs=params.prompt_logprobs)
    budget, load = Budget(sizes, drafter, fixed, untimed=False), Load(rows, rows, 0, 512, needs)
    shape = {
        "first": budget.first_shape(load._replace(unread=100)),
        "prefill": budget.best_prefill(load._replace(unread=100)),
        "decode": budget.wishes(load, 512)[0][0],
    }[kind]
    return Programs(model, drafter, sizes, settings).lower(shape)
