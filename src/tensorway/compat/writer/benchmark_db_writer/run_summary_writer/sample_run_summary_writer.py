"""The checks that MaxText's benchmark runner imports."""

import logging

from tensorway.runs import HardwareInfo, ModelInfo, SoftwareInfo

from ..bq_writer_utils import validate_id

logger = logging.getLogger(__name__)


def validate_model_id(model_id: str, is_test: bool = False) -> bool:
    return validate_id(logger, model_id, "model_info", "model_id", ModelInfo, is_test)


def validate_hardware_id(hardware_id: str, is_test: bool = False) -> bool:
    return validate_id(logger, hardware_id, "hardware_info", "hardware_id", HardwareInfo, is_test)


def validate_software_id(software_id: str, is_test: bool = False) -> bool:
    return validate_id(logger, software_id, "software_info", "software_id", SoftwareInfo, is_test)
