"""Modules and layers."""

from minidl.nn.layers import (
    AdaptiveAvgPool2d,
    AvgPool2d,
    BatchNorm2d,
    Conv2d,
    Dropout,
    Flatten,
    Identity,
    LeakyReLU,
    Linear,
    MaxPool2d,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Tanh,
    Upsample,
    initial,
    skip_init,
)
from minidl.nn.module import Module, ModuleList, Parameter, copy_state
from minidl.nn.sequential import Sequential
