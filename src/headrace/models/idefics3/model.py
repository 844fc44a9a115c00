"""The model."""

from headrace.layers.build_context import BuildContext
from headrace.models import llama
from headrace.models.base import Family
from headrace.models.decoder import Decoder
from headrace.models.idefics3.config import Idefics3Config
from headrace.models.idefics3.processor import TiledSight
from headrace.models.idefics3.tensors import TEXT, schema
from headrace.models.idefics3.vision import SiglipTower


def tower(c: Idefics3Config, kit: BuildContext) -> SiglipTower | None:
    return SiglipTower(c, kit.for_tower()) if kit.images else None


def build(c: Idefics3Config, kit: BuildContext) -> Decoder:
    return llama.build(c, kit, TEXT, tower(c, kit))


FAMILY = Family(Idefics3Config.parse, schema, build, TiledSight, tower)
