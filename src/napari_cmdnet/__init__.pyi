# The public names. Type checkers read this file, and so does `__init__.py` at run time.

from .core.errors import CmdnetError as CmdnetError
from .core.progress import Monitor as Monitor
from .evaluation.evaluate import Evaluation as Evaluation
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.scores import Scores as Scores
from .evaluation.scores import score as score
from .figures.one_image import save_figure as save_figure
from .formats.exports import export_labels as export_labels
from .formats.imports import ImportedLabels as ImportedLabels
from .formats.imports import import_labels as import_labels
from .inference.outliner import outline as outline
from .inference.prompts import Outline as Outline
from .inference.segment import segment as segment
from .inference.segmentation import SceneSegmentations as SceneSegmentations
from .inference.segmentation import Segmentation as Segmentation
from .inference.segmentation import StackSegmentation as StackSegmentation
from .inference.segmentation import open_result as open_result
from .labels.plane import LabelPlane as LabelPlane
from .measurement.audit import Answer as Answer
from .measurement.audit import Audit as Audit
from .measurement.measure import measure as measure
from .measurement.tables import Tables as Tables
from .models.bioimageio import export_model as export_model
from .models.model import Model as Model
from .models.model import load_model as load_model
from .reporting.report import Report as Report
from .reporting.report import report as report
from .study.records import StudyImage as StudyImage
from .study.study import Study as Study
from .study.study_figures import save_figures as save_figures
from .training.fine_tune import fine_tune as fine_tune
from .training.outcome import FineTuneResult as FineTuneResult
from .training.train import AuxiliaryTrainResult as AuxiliaryTrainResult
from .training.train import TrainResult as TrainResult
from .training.train import train as train

__version__: str
