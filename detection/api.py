"""The names that `detection` offers."""

from detection.batches.augment import Augmentation
from detection.batches.loader import Loader
from detection.boxes import Detection, Detections, iou, to_centres, to_corners
from detection.data.classes import read_class_folders
from detection.data.custom import make_dataset
from detection.data.dataset import Dataset, Sample
from detection.data.shapes import draw_shapes, draw_single_shapes
from detection.data.splits import read_dataset, read_for_training
from detection.errors import InputError
from detection.files import new_folder
from detection.formats.export import export
from detection.formats.weights import load_network, weights_file
from detection.heads import GroundTruth, Head
from detection.heads.yolov1 import GridHead
from detection.heads.yolov1_logistic import LogisticGridHead
from detection.heads.yolov3 import AnchorHead
from detection.inference.detector import Detector, load
from detection.inference.drawing import draw_detections, draw_sheet
from detection.inference.nms import nms
from detection.inference.sources import read_video
from detection.metrics.evaluation import evaluate
from detection.models import built_in, layers, yolov1_classifier
from detection.models.architecture import Architecture
from detection.models.network import Network
from detection.program import exit_status, positive
from detection.training.folder import Run
from detection.training.starting import starting_network
from detection.training.trainer import train
