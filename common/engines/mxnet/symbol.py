"""The architecture table as an MXNet symbol, from uint8 pixels to logits and loss.

It is NCHW throughout. Stock MXNet shows an NHWC batch norm to cuDNN as a batch of N*H*W, beyond the
sizes that cuDNN takes, and transposing around each norm would move 73 GB a step.
"""

from dataclasses import dataclass

from mxnet import sym
from mxnet.symbol import Symbol

from ...model.resnet import BN_DECAY, BN_EPSILON, NORM_PARTS, Block, ConvNorm, Network
from ...settings.schema import UpdateSettings
from ..update_rule import prior_log_odds


@dataclass(frozen=True)
class SymbolBuilder:
    network: Network
    dtype: str
    on_gpu: bool
    freezes_bn: bool = False

    @property
    def compute_dtype(self) -> str:
        """The CPU has no fp16 convolution, so there only weights and gradients are fp16."""
        return self.dtype if self.on_gpu else "float32"

    def logits(self) -> Symbol:
        x = sym.cast(sym.var("images", dtype="uint8"), dtype="float32")
        x = sym.broadcast_div(sym.broadcast_sub(x, sym.var("pixel_mean")), sym.var("pixel_std"))
        return self.classify(sym.transpose(x, axes=(0, 3, 1, 2)))

    def classify(self, x: Symbol) -> Symbol:
        """From normalised fp32 pixels in NCHW."""
        x = self._conv_norm(self._cast(x, "float32"), self.network.stem, relu=True)
        x = sym.Pooling(x, kernel=(3, 3), pool_type="max", stride=(2, 2), pad=(1, 1))
        for block in self.network.blocks:
            x = self._block(x, block)
        return self._head(sym.Pooling(x, kernel=(1, 1), pool_type="avg", global_pool=True))

    def _head(self, x: Symbol) -> Symbol:
        bias = self._cast(sym.var("fc.bias", dtype="float32"), "float32")
        x = sym.FullyConnected(x, self._matrix("fc.weight"), bias, num_hidden=self.network.classes)
        return sym.cast(x, dtype="float32")

    def loss(self, update: UpdateSettings, batch_size: int) -> Symbol:
        """Outputs the scaled mean loss, to differentiate, and the plain summed loss."""
        logits = self.logits()
        labels = sym.var("labels", dtype="float32")

        classes = self.network.classes
        smoothing = update.label_smoothing
        spread = smoothing / classes
        targets = sym.one_hot(labels, classes, on_value=1 - smoothing + spread, off_value=spread)
        if update.loss == "softmax":
            losses = -(targets * sym.log_softmax(logits))
        else:
            logits = logits + prior_log_odds(classes)
            losses = sym.Activation(logits, "softrelu") - targets * logits

        is_real = labels >= 0
        total = sym.sum(sym.sum(losses, axis=1) * is_real)
        scaled = total * sym.var("loss_scale") / (batch_size * update.accumulate)
        return sym.Group([sym.make_loss(scaled), sym.stop_gradient(total)])

    def _block(self, x: Symbol, block: Block) -> Symbol:
        y = self._conv_norm(x, block.first, relu=True)
        y = self._conv_norm(y, block.middle, relu=True)
        shortcut = self._conv_norm(x, block.shortcut) if block.shortcut else x
        return sym.Activation(self._conv_norm(y, block.last) + shortcut, "relu")

    def _conv_norm(self, x: Symbol, unit: ConvNorm, relu: bool = False) -> Symbol:
        x = sym.BatchNorm(
            self._convolution(x, unit),
            *(sym.var(f"{unit.norm}.{part}", dtype="float32") for part in NORM_PARTS),
            eps=BN_EPSILON,
            momentum=BN_DECAY,
            fix_gamma=False,
            use_global_stats=self.freezes_bn,
            name=unit.norm,
        )
        return sym.Activation(x, "relu") if relu else x

    def _convolution(self, x: Symbol, unit: ConvNorm) -> Symbol:
        return sym.Convolution(
            x,
            self._matrix(f"{unit.conv}.weight"),
            kernel=(unit.kernel,) * 2,
            stride=(unit.stride,) * 2,
            pad=(unit.padding,) * 2,
            num_filter=unit.outputs,
            no_bias=True,
            name=unit.conv,
        )

    def _matrix(self, name: str) -> Symbol:
        return self._cast(sym.var(name, dtype=self.dtype), self.dtype)

    def _cast(self, x: Symbol, dtype: str) -> Symbol:
        return x if dtype == self.compute_dtype else sym.cast(x, dtype=self.compute_dtype)
