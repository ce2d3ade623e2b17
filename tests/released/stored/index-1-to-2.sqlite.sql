-- What the release of format 2 made of index-1.sqlite.sql, with one source added.
ALTER TABLE pharia_chunks ADD COLUMN header BLOB;
CREATE TABLE pharia_words (
    chunk INTEGER PRIMARY KEY REFERENCES pharia_chunks ON DELETE CASCADE,
    index_id BIGINT NOT NULL,
    length INTEGER NOT NULL,
    terms TEXT NOT NULL
);
CREATE INDEX pharia_words_by_index ON pharia_words (index_id, chunk, length);
CREATE TABLE pharia_sources (
    document INTEGER PRIMARY KEY REFERENCES pharia_documents ON DELETE CASCADE,
    file BLOB NOT NULL
);
CREATE VIRTUAL TABLE pharia_fts USING fts5 (terms, content = pharia_words,
        content_rowid = chunk, columnsize = 0, tokenize = "ascii tokenchars '_-.'");
CREATE VIRTUAL TABLE pharia_postings USING fts5vocab (pharia_fts, instance);
CREATE TRIGGER pharia_words_deleted AFTER DELETE ON pharia_words BEGIN
            INSERT INTO pharia_fts (pharia_fts, rowid, terms)
            VALUES ('delete', old.chunk, old.terms);
        END;
CREATE TRIGGER pharia_needs_format_2 BEFORE INSERT ON pharia_chunks
        WHEN new.header IS NULL BEGIN
            SELECT RAISE(ABORT, 'a newer release has upgraded it');
        END;
INSERT INTO pharia_words VALUES (1, 1, 8, '1_knead 1_the 1_dough 1_and 1_bake 1_it 1_hot 1_gruss');
INSERT INTO pharia_words VALUES (2, 1, 7, '1_a 1_telescop 1_show 1_the 1_moon 1_of 1_jupit');
INSERT INTO pharia_sources VALUES (1, X'2F646F63732F62726561642E747874');
INSERT INTO pharia_fts (rowid, terms) SELECT chunk, terms FROM pharia_words;
UPDATE pharia_format SET version = 2;
