"""Small cfgs that between them use every section and activation."""

NET = "[net]\nwidth=64\nheight=32\nchannels=3\n"


def conv(filters, size=3, stride=1, activation="leaky", more="batch_normalize=1"):
    return f"[convolutional]\nfilters={filters}\nsize={size}\nstride={stride}\npad=1\nactivation={activation}\n{more}\n"


def yolo(more="", activation="linear"):
    return conv(14, 1, 1, activation, "") + f"[yolo]\nmask=0,2\nanchors=10,14, 23,27, 17,8\nclasses=2\nnum=3\n{more}\n"


START = NET + conv(8, stride=2)
IN_OPENCV = {
    "activations": START
    + "".join(conv(8, activation=name) for name in ("mish", "swish", "logistic", "relu"))
    + yolo("scale_x_y=1.2"),
    "groups": START
    + conv(16, 5, more="groups=2")
    + "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n"
    + conv(8)
    + "[route]\nlayers=-1,0\n"
    + yolo(),
    "pools": START
    + "[maxpool]\nsize=5\nstride=1\n[maxpool]\nsize=2\nstride=2\n[maxpool]\nsize=2\nstride=1\n[upsample]\nstride=2\n"
    + yolo(),
    "shortcut": START + conv(8) + "[dropout]\nprobability=.2\n[shortcut]\nfrom=-3\nactivation=leaky\n" + yolo(),
    "narrow shortcut": START + conv(16) + "[shortcut]\nfrom=-2\nactivation=linear\n" + yolo(),
    "wide shortcut": START + conv(4) + "[shortcut]\nfrom=-2\nactivation=linear\n" + yolo(),
    "squeeze": START + "[avgpool]\n" + conv(8, 1, 1, "logistic", "") + "[scale_channels]\nfrom=-3\n" + yolo(),
    "attention": START + conv(8, 1, 1, "logistic") + "[sam]\nfrom=-2\n" + yolo("nms_kind=greedynms"),
    "new coords": START + yolo("scale_x_y=2\nnew_coords=1\nnms_kind=diounms\nbeta_nms=0.8", activation="logistic"),
    "reorg": START
    + "[reorg]\nstride=2\n"
    + conv(14, 1, 1, "linear", "")
    + "[region]\nanchors=1.5,2,3,1\nnum=2\nclasses=2\nsoftmax=1\ncoords=4\n",
}
STRIDED_SHORTCUT = START + conv(16, stride=2) + "[shortcut]\nfrom=-2\n" + yolo()
FIRST_VERSION = (
    START + conv(4, stride=2, activation="relu6") + "[local]\nsize=3\nstride=2\npad=1\nfilters=5\nactivation=leaky\n"
    "[connected]\noutput=9\nbatch_normalize=1\nactivation=leaky\n[connected]\noutput=48\nactivation=linear\n"
    "[detection]\nclasses=2\ncoords=4\nside=2\nnum=2\nsqrt=1\nrescore=1\n"
)
