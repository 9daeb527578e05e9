"""The baselines of the Compositional GAN paper, on photograft's data pipeline, training loop and blocks."""

from baselines.cyclegan import CycleGan
from baselines.pix2pix import Pix2Pix
from baselines.stgan import StGan

BASELINES = {"st-gan": StGan, "pix2pix": Pix2Pix, "cyclegan": CycleGan}
