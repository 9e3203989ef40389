"""Runs a network of `bench.networks` on nbconv or PyTorch, with the same weights."""

import math

import numpy as np
import torch
import torch.nn.functional as F

import nbconv

ACTIVATIONS = {None: lambda y: y, "relu": lambda y: np.maximum(y, 0), "relu6": lambda y: np.clip(y, 0, 6)}


class Builder:
    """A layer is made when the first run reaches it. Octave layers are composed, unless a builder has its own."""

    def __init__(self, network, rank):
        self.network, self.rank, self.multiplications = network, rank, 0
        self.trained = None  # an iterator of weights and biases, to take the place of random ones
        self._rng, self._layers, self._reached = np.random.default_rng(0), [], 0

    def __call__(self, x):
        self._reached = 0
        return self.network(self, x)

    def layer(self, make):
        if self._reached == len(self._layers):
            self._layers.append(make())
        self._reached += 1
        return self._layers[self._reached - 1]

    def weights(self, filters, channels, kernel, has_bias=True):
        """Channels first."""
        if self.trained:
            return next(self.trained)
        w = self._rng.standard_normal((filters, channels, *[kernel] * self.rank), np.float32)
        return w / math.sqrt(w[0].size), self._rng.standard_normal(filters, np.float32) / 10 if has_bias else None

    def octave(self, bands, filters, kernel, stride=1, activation=None, residual=(None, None), alpha=0.5):
        high, low = bands
        counts = filters - int(alpha * filters), int(alpha * filters)
        if stride == 2:
            high = self.halve(high)
        results = [None, None]
        for band, count in enumerate(counts):
            if count:
                total = residual[band]
                if low is not None and band == 0 and stride == 1:
                    doubled = self.double(self.conv(low, count, kernel, has_bias=False))
                    total = doubled if total is None else self.add(doubled, total)
                elif low is not None:
                    source = self.halve(low) if band == 1 and stride == 2 else low
                    total = self.conv(source, count, kernel, residual=total, has_bias=False)
                source = self.halve(high) if band else high
                results[band] = self.conv(source, count, kernel, activation=activation, residual=total)
        return tuple(results)


class Ours(Builder):
    """Plain operators and NumPy, with channels first, for `nbconv.fuse`."""

    def channels(self, x):
        return x.shape[1]

    def conv(self, x, filters, kernel, stride=1, groups=1, activation=None, residual=None):
        w, bias = self.layer(lambda: self.weights(filters, x.shape[1] // groups, kernel))
        y = nbconv.conv(x, w, bias, stride=stride, padding=kernel // 2, groups=groups)
        self.multiplications += y.size * w[0].size
        return ACTIVATIONS[activation](y if residual is None else y + residual)

    def octave(self, bands, filters, kernel, stride=1, activation=None, residual=(None, None), alpha=0.5):
        def make():
            parts = {"hh": None}
            for target, count in zip("hl", (filters - int(alpha * filters), int(alpha * filters)), strict=True):
                for source, x in zip("lh", bands[::-1], strict=True):
                    if count and x is not None:
                        w, parts[f"bias_{target}"] = self.weights(count, x.shape[1], kernel, source == "h")
                        parts[source + target] = w
                        halvings = max(stride - 1 + (target == "l"), source == "l")
                        self.multiplications += w.size * bands[0][:, 0].size // 4**halvings
            return nbconv.OctaveWeights(**parts)

        results = zip(nbconv.octave_conv(*bands, self.layer(make), stride=stride), residual, strict=True)
        return tuple(
            y if y is None else ACTIVATIONS[activation](y if plus is None else y + plus) for y, plus in results
        )

    def max_pool(self, x, kernel, stride):
        return nbconv.max_pool(x, kernel, stride=stride, padding=(kernel - 1) // 2)

    def global_mean(self, x):
        return nbconv.adaptive_avg_pool(x, 1)

    def double_and_join(self, x, skip):
        w, _ = self.layer(lambda: self.weights(x.shape[1], skip.shape[1], 2, has_bias=False))
        self.multiplications += w.size * x[:, 0].size
        return np.concatenate([skip, nbconv.conv_transpose(x, w, stride=2)], axis=1)


class Torch(Builder):
    """Sums and activations are in place."""

    def __init__(self, network, rank, memory_format):
        super().__init__(network, rank)
        self._format = memory_format

    def _function(self, name):
        return getattr(F, f"{name}{self.rank}d")

    def _parameters(self, *shape, **options):
        def make():
            w, bias = self.weights(*shape, **options)
            return torch.from_numpy(w).contiguous(
                memory_format=self._format
            ), None if bias is None else torch.from_numpy(bias)

        return self.layer(make)

    def channels(self, x):
        return x.shape[1]

    def conv(self, x, filters, kernel, stride=1, groups=1, activation=None, residual=None, has_bias=True):
        w, bias = self._parameters(filters, x.shape[1] // groups, kernel, has_bias=has_bias)
        y = self._function("conv")(x, w, bias, stride, kernel // 2, 1, groups)
        y = y if residual is None else y.add_(residual)
        return getattr(F, activation)(y, inplace=True) if activation else y

    def add(self, fresh, other):
        return fresh.add_(other)

    def halve(self, x):
        return self._function("avg_pool")(x, 2, ceil_mode=True)

    def double(self, x):
        return F.interpolate(x, scale_factor=2)

    def max_pool(self, x, kernel, stride):
        return self._function("max_pool")(x, kernel, stride, (kernel - 1) // 2)

    def global_mean(self, x):
        return self._function("adaptive_avg_pool")(x, 1)

    def double_and_join(self, x, skip):
        w, _ = self._parameters(x.shape[1], skip.shape[1], 2, has_bias=False)
        return torch.cat([skip, self._function("conv_transpose")(x, w, stride=2)], 1)
