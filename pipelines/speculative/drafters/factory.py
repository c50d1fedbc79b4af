"""Chooses the expander for a decoder's `draft`, which is a draft model or a trained head."""

from outrider.pipelines.speculative.drafter import DrafterContext
from outrider.pipelines.speculative.drafters.draft_model import DraftModelExpander
from outrider.pipelines.speculative.expander import Expander


def make_expander(context: DrafterContext) -> Expander:
    model = context.draft_model
    assert model, "the method must declare that it needs a draft model"
    if context.head:  # these modules import torch, which listing the methods must not
        from outrider.pipelines.speculative.drafters import dflash, eagle, multi_head, plugin_head
        from outrider.platform.models.draft.autoregressive import AutoregressiveHeadModel
        from outrider.platform.models.draft.dflash import DFlashModel
        from outrider.platform.models.draft.multi_head import MultiHeadModel
        from outrider.platform.models.draft.plugin import PluginHeadModel

        match model:
            case AutoregressiveHeadModel():
                return eagle.EagleExpander(model, context.vocab_size)
            case MultiHeadModel():
                return multi_head.MultiHeadExpander(model)
            case DFlashModel():
                return dflash.DFlashExpander(model)
            case PluginHeadModel():
                return plugin_head.PluginHeadExpander(model)
    return DraftModelExpander(model, context.vocab_size)  # Kangaroo and PARD load as ordinary causal models
