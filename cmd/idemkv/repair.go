package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/idemkv/idemkv"
)

type repairCommand struct {
	Dir string `arg:"" help:"A stopped store's directory."`
	Yes bool   `help:"Go on without asking, whatever the plan loses."`
}

func (repairCommand) Help() string {
	return `It reads the whole store, keeps all that is readable, and says what it will lose before it changes anything. It then asks; without a terminal, it stops there unless you pass --yes. The damaged files are deleted, so copy the directory first to keep them. If a repair is interrupted, run it again.

    idemkv repair /var/lib/payments/idemkv`
}

func (c *repairCommand) Run(ctx context.Context, a *app) error {
	if err := checkPath("the directory to repair", c.Dir); err != nil {
		return err
	}
	key, err := a.encryptionKey()
	if err == nil {
		err = checkOwner(c.Dir)
	}
	if err != nil {
		return err
	}
	bar := a.progress("reading", unknownTotal)
	plan, err := idemkv.Repair(ctx, c.Dir, idemkv.Options{EncryptionKey: key}, func(plan idemkv.RepairPlan) error {
		bar.Close()
		if err := show(a, plan, describePlan(plan)); err != nil {
			return err
		}
		if err := c.ask(ctx); err != nil {
			return err
		}
		bar = a.progress("repairing", unknownTotal)
		return nil
	})
	switch bar.Close(); {
	case errors.Is(err, idemkv.ErrInUse):
		return fmt.Errorf("%w\nStop the service first", err)
	case err != nil:
		return err
	case !plan.Needed():
		return show(a, plan, "No damage, so nothing to repair. Records that are quarantined already stay so; `idemkv unresolved` lists any.\n")
	}
	note("Repaired.")
	return nil
}

func (c *repairCommand) ask(ctx context.Context) error {
	if c.Yes {
		return nil
	}
	if !isTerminal(os.Stdin) {
		return usage("nothing was changed; to carry out this plan, pass --yes")
	}
	fmt.Fprint(os.Stderr, "Type yes to carry out this plan: ")
	answer := make(chan string, 1)
	go func() { // a read cannot be interrupted
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n')
		answer <- strings.TrimSpace(line)
	}()
	select {
	case line := <-answer:
		if strings.EqualFold(line, "yes") {
			return nil
		}
	case <-ctx.Done():
	}
	return errors.New("nothing was changed")
}

func describePlan(plan idemkv.RepairPlan) string {
	var text strings.Builder
	if plan.Unfinished {
		text.WriteString("An earlier repair was interrupted, and will be finished. What it lost stays lost, and is on record.\n")
	}
	quarantined := 0
	for _, shard := range plan.Shards {
		quarantined += shard.Quarantined
		fmt.Fprintf(&text, "Shard %d will be rebuilt, which needs %s of free space, and its old files deleted. The damage:\n    %q\n",
			shard.Shard, formatBytes(shard.NeedBytes), shard.Damage)
	}
	if plan.CorrectedBits > 0 {
		fmt.Fprintf(&text, "Flipped bits that will be corrected: %s.\n", humanize.Comma(int64(plan.CorrectedBits)))
	}
	if quarantined > 0 {
		fmt.Fprintf(&text, "Unreadable records that will be quarantined: up to %s. Their keys stay refused until you resolve them.\n", humanize.Comma(int64(quarantined)))
	}
	for _, gap := range plan.Forgotten {
		fmt.Fprintf(&text, "LOST: keys first used from %s to %s may be forgotten, and a retry with one would run again.\n", formatTime(gap.From), formatTime(gap.To))
	}
	if plan.FencesOpenRecords {
		text.WriteString("Records that are in flight, or whose outcome is lost, will be indeterminate. `idemkv unresolved` lists them.\n" +
			"They may have got further than their checkpoints say, so ask the provider before you void one.\n")
	} else {
		text.WriteString("No key will be forgotten.\n")
	}
	return text.String()
}
