package bulk

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/idemkv/idemkv/idem"
	"github.com/idemkv/idemkv/internal/admin"
)

// Apply sends the rows that are still to be applied, and fills in their results. After each batch it
// tells progress how many rows of the file are behind it. It stops if ctx ends or the store fails.
func Apply(ctx context.Context, s admin.Service, rows []Row, dryRun bool, progress func(done int)) error {
	for done := 0; done < len(rows); progress(done) {
		batch, taken := nextBatch(rows[done:])
		if done += taken; len(batch) == 0 {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := send(ctx, s, batch, dryRun); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// nextBatch returns the first pending rows that fit one request, and how many rows it has passed.
func nextBatch(rows []Row) (batch []*Row, taken int) {
	var encoded bytes.Buffer
	for i := range rows {
		if !rows[i].pending() {
			continue
		}
		_ = admin.Encode(&encoded, rows[i].Item) // only its size matters here, and sending reports the error
		if len(batch) == admin.MaxBatchItems || len(batch) > 0 && encoded.Len() > admin.BatchBytes {
			return batch, i
		}
		batch = append(batch, &rows[i])
	}
	return batch, len(rows)
}

func send(ctx context.Context, s admin.Service, batch []*Row, dryRun bool) error {
	request := admin.Batch{DryRun: dryRun}
	for _, row := range batch {
		request.Resolutions = append(request.Resolutions, row.Item)
	}
	answer, err := s.ResolveMany(ctx, request)
	if err != nil {
		result := admin.ResultOfError(err)
		for _, row := range batch {
			row.Result = result
		}
		if len(batch) == 1 && errors.Is(err, idem.ErrTooLarge) { // the fault is that row's alone
			return nil
		}
		return err
	}
	for i, row := range batch {
		if row.Result = answer.Results[i]; row.Result.Status == admin.StatusUnknown && err == nil {
			err = fmt.Errorf("%w: see row %d", idem.ErrUnavailable, row.Number)
		}
	}
	return err
}
