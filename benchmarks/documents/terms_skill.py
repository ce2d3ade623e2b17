"""The benchmark's skill for contracts."""

from datetime import date

from pydantic import BaseModel, Field

from pharia_skill import Csi, File, Quote, skill


class Input(BaseModel):
    file: File


class Terms(BaseModel):
    signed: date | None = Field(description="The day on which it is made (geschlossen am)")
    notice_period: Quote | None = Field(
        description="The period of notice to terminate the agreement (Kündigungsfrist, kündigen)"
    )
    governing_law: Quote | None = Field(
        description="The country whose law governs the agreement (anwendbares Recht)"
    )
    liability_cap: Quote | None = Field(
        description="The sum to which liability is limited (Haftung, haftet)"
    )


@skill
def contract(csi: Csi, input: Input) -> Terms:
    task = "Extract the terms of this contract."
    return csi.extract_document("default", input.file, Terms, instructions=task).value
