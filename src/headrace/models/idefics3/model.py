"""Builds Idefics3 from Llama and the SigLIP vision tower."""

from headrace.layers.build_context import BuildContext
from headrace.models import llama
from headrace.models.base import ModelFamily
from headrace.models.decoder import DecoderModel
from headrace.models.idefics3.config import Idefics3Config
from headrace.models.idefics3.processor import Idefics3Processor
from headrace.models.idefics3.tensors import LANGUAGE_MODEL_PREFIX, schema
from headrace.models.idefics3.vision import SiglipVisionTower


def build_vision_tower(config: Idefics3Config, ctx: BuildContext) -> SiglipVisionTower | None:
    return SiglipVisionTower(config, ctx.unquantized()) if ctx.load_vision_tower else None


def build(config: Idefics3Config, ctx: BuildContext) -> DecoderModel:
    return llama.build(config, ctx, LANGUAGE_MODEL_PREFIX, build_vision_tower(config, ctx))


FAMILY = ModelFamily(Idefics3Config.parse, schema, build, Idefics3Processor, build_vision_tower)
