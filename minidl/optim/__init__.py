"""Optimizers, learning-rate schedules and weight averaging."""

from minidl.optim.adam import Adam, AdamW
from minidl.optim.average import EMA
from minidl.optim.optimizer import Optimizer
from minidl.optim.schedule import cosine, warmup
from minidl.optim.sgd import SGD
