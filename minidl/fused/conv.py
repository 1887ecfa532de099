"""A convolution whose backward pass is fused with the engine's sums of gradients."""

from minidl.autograd import Node
from minidl.devices import Array
from minidl.ops.conv import Convolution, add_weight_grad
from minidl.tensor import Tensor


class AccumulatingConvolution(Convolution):
    """A faster Convolution. Its kernels add each gradient to what is there, which saves the engine a pass over it."""

    def input_grad(self, grad: Array, addend: Array | None = None) -> Array | None:
        return super().input_grad(grad, self.take_input_grad())

    @property
    def input_node(self) -> Node | None:
        """The call that made the images, if they need a gradient."""
        edge = self.input_edges[0]
        return edge.target if edge is not None and isinstance(edge.target, Node) else None

    def take_input_grad(self) -> Array | None:
        """The gradient that the images have from their other users. It must go back as part of this one's."""
        node = self.input_node
        if node is None:
            return None
        grad = node.grad
        node.grad = None
        return grad

    def weight_grad(self, grad: Array) -> Array | None:
        total = self.leaf_grad(position=1)
        if total is None:
            return super().weight_grad(grad)
        add_weight_grad(self.x, grad, total.reshape(self.weight.shape), self.window, self.groups)
        return None

    def leaf_grad(self, position: int) -> Array | None:
        """The `.grad` of that argument, if it is a leaf with one that a kernel can add to."""
        edge = self.input_edges[position]
        total = edge.target.grad if edge is not None and isinstance(edge.target, Tensor) else None
        return total if total is not None and total.flags.c_contiguous else None
