"""The model."""

from headrace.layers.kit import Kit
from headrace.models import llama
from headrace.models.base import Family
from headrace.models.decoder import Decoder
from headrace.models.idefics3.config import Idefics3Config
from headrace.models.idefics3.sight import TiledSight
from headrace.models.idefics3.tensors import TEXT, schema
from headrace.models.idefics3.tower import SiglipTower


def tower(c: Idefics3Config, kit: Kit) -> SiglipTower | None:
    return SiglipTower(c, kit.for_tower()) if kit.pictures else None


def build(c: Idefics3Config, kit: Kit) -> Decoder:
    return llama.build(c, kit, TEXT, tower(c, kit))


FAMILY = Family(Idefics3Config.parse, schema, build, TiledSight, tower)
