"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ROW_NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "api_keys",
        sa.Column("id", ROW_NUMBER, nullable=False),
        sa.Column("token", sa.LargeBinary(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger()),
        sa.Column("revoked_at", sa.BigInteger()),
        sa.Column("last_used_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "audit",
        sa.Column("id", ROW_NUMBER, nullable=False),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("key", sa.BigInteger()),
        sa.Column("subject_token", sa.LargeBinary()),
        sa.Column("outcome", sa.String(), nullable=False),
        sa.Column("score", sa.Double()),
        sa.Column("threshold", sa.Double()),
        sa.Column("bundle", sa.String()),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(op.f("ix_audit_at"), "audit", ["at"])
    op.create_index(op.f("ix_audit_subject_token"), "audit", ["subject_token"])
    op.create_table(
        "changes",
        sa.Column("revision", ROW_NUMBER, autoincrement=False, nullable=False),
        sa.Column("subject", sa.BigInteger(), nullable=False),
        sa.Column("former_mark", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("revision"),
    )
    op.create_table(
        "erasures",
        sa.Column("token", sa.LargeBinary(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("token"),
    )
    op.create_table(
        "evaluations",
        sa.Column("id", ROW_NUMBER, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("protocol", sa.String(), nullable=False),
        sa.Column("dataset", sa.String()),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("progress", sa.Double(), nullable=False),
        sa.Column("reason", sa.String()),
        sa.Column("rank1", sa.Double()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "retired_bundles",
        sa.Column("bundle", sa.String(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("bundle"),
    )
    op.create_table(
        "site",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("key_check", sa.LargeBinary(), nullable=False),
        sa.Column("bundle", sa.String()),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("mark", sa.LargeBinary(), nullable=False),
        sa.Column("people", sa.BigInteger(), nullable=False),
        sa.Column("score_margin", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "subjects",
        sa.Column("id", ROW_NUMBER, autoincrement=False, nullable=False),
        sa.Column("token", sa.LargeBinary(), nullable=False),
        sa.Column("lookup", sa.LargeBinary(), nullable=False),
        sa.Column("sealed_id", sa.LargeBinary(), nullable=False),
        sa.Column("sealed_name", sa.LargeBinary()),
        sa.Column("suspended", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("lookup"),
        sa.UniqueConstraint("token"),
    )
    op.create_table(
        "evaluation_files",
        sa.Column("evaluation", ROW_NUMBER, autoincrement=False, nullable=False),
        sa.Column("name", sa.String(), autoincrement=False, nullable=False),
        sa.Column("sealed_content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["evaluation"], ["evaluations.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("evaluation", "name"),
    )
    op.create_table(
        "templates",
        sa.Column("id", ROW_NUMBER, nullable=False),
        sa.Column("subject", ROW_NUMBER, nullable=False),
        sa.Column("token", sa.LargeBinary(), nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["subject"], ["subjects.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("subject", "fingerprint"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "embeddings",
        sa.Column("template", ROW_NUMBER, autoincrement=False, nullable=False),
        sa.Column("bundle", sa.String(), autoincrement=False, nullable=False),
        sa.Column("subject", sa.BigInteger(), nullable=False),
        sa.Column("quality", sa.Double(), nullable=False),
        sa.Column("refusal", sa.String()),
        sa.Column("sealed_key", sa.LargeBinary()),
        sa.Column("sealed_features", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["template"], ["templates.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("template", "bundle"),
    )
    op.create_index(
        "embeddings_by_subject", "embeddings", ["bundle", "subject", "template", "sealed_key"]
    )
    op.create_table(
        "photos",
        sa.Column("template", ROW_NUMBER, autoincrement=False, nullable=False),
        sa.Column("sealed_jpeg", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["template"], ["templates.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("template"),
    )
