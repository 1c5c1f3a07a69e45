// The scheduler's record of a request and of each of its choices.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "scheduler/checked_request.h"
#include "scheduler/logit_edits.h"
#include "scheduler/ngram_index.h"
#include "scheduler/route_record.h"
#include "scheduler/speculation.h"
#include "text/vocabulary.h"

namespace waybill {

// A computed prompt that is held for the choices that have yet to start from it. Each of them runs
// the prompt's last token itself, as an ordinary range of one.
struct Stem {
  int positions = 0;
  std::vector<PageId> pages;
  RouteRecord routes;
};

struct ScheduledJob {
  RequestId id = 0;
  CheckedRequest request;
  int sequences_made = 0;  // A choice costs no memory until its turn comes.
  int open_choices = 0;
  int resident_choices = 0;          // Leaves out those that are outdated.
  std::optional<int> cached_tokens;  // Set when the first choice starts.
  std::optional<Stem> stem;
};

// Where a sequence's K and V are. Pre-emption resets this and nothing else.
struct Residence {
  std::vector<PageId> pages;
  int computed = 0;             // Positions.
  int sealed_pages = 0;         // The first ones, which the prefix tree has been offered.
  std::vector<TokenId> drafts;  // Guesses at the next tokens, which no step has verified yet.
};

// One choice. Its tokens, their scores and its routes only ever grow.
class Sequence {
 public:
  // `job` and `speculation` must outlive this.
  Sequence(ScheduledJob& job, int choice, RouteRecord routes, int context,
           const SpeculationOptions& speculation);

  ScheduledJob& job() const { return *job_; }
  const CheckedRequest& request() const { return job_->request; }
  int choice() const { return choice_; }
  std::span<const TokenId> tokens() const { return tokens_; }
  int size() const { return static_cast<int>(tokens_.size()); }
  const LogitEdits& edits() const { return edits_; }
  int generated() const { return size() - static_cast<int>(request().prompt.size()); }
  int tokens_left() const { return *request().stop.max_tokens - generated(); }
  bool finished() const { return finish_.has_value(); }
  // It has tokens from earlier weights. Its routes are theirs even if its K and V are recomputed,
  // so it may take pages from others but gives none.
  bool outdated() const { return outdated_; }
  void MarkOutdated() { outdated_ = true; }

  RouteRecord& routes() { return routes_; }
  Residence& residence() { return residence_; }
  const Residence& residence() const { return residence_; }
  bool resident() const { return !residence_.pages.empty(); }
  // A draft layer caches each row's result one slot further on.
  int lookahead() const { return speculation_->uses_draft_layer() ? 1 : 0; }
  // The slots that its pages must have. A prompt that fills the context is only scored, so its last
  // position can be left out.
  int slots() const { return std::min(size() + lookahead(), context_); }
  int uncomputed() const { return slots() - lookahead() - residence_.computed; }
  // It lacks only the row of its own last token.
  bool decoding() const { return generated() > 0 && uncomputed() == 1; }

  // The first position whose logits are still wanted. Those before the last score the prompt.
  int FirstWantedPosition() const;

  // Cuts or extends its drafts to at most `count`, and to those that its length leaves a use for.
  void SettleDrafts(int count);
  DraftCounts& draft_counts() { return draft_counts_; }

  void AddPromptScore(ScoredToken score);
  // Appends a drawn token, and finishes if that meets a stop condition. `vocabulary` is read only
  // if the request has stop strings.
  void Accept(ScoredToken drawn, const Vocabulary* vocabulary);
  // For a request that wants no tokens, once its prompt has run.
  void FinishWithoutOutput();
  void Interrupt(const Finish& finish) { finish_ = finish; }

  bool has_unsent_tokens() const { return !unsent_tokens_.empty(); }
  bool HasUpdate() const;
  Update TakeUpdate();

 private:
  std::optional<Finish> FindEnding(TokenId token, const Vocabulary* vocabulary);

  ScheduledJob* job_;
  int choice_;
  int context_;
  const SpeculationOptions* speculation_;
  std::vector<TokenId> tokens_;  // The prompt and the output.
  RouteRecord routes_;
  Residence residence_;
  LogitEdits edits_;
  NgramIndex ngrams_;
  DraftCounts draft_counts_;
  StopStrings::State stop_state_;
  int next_scored_;  // The position of the next prompt token to score.
  bool prompt_has_run_ = false;
  bool outdated_ = false;
  std::vector<ScoredToken> unsent_prompt_scores_;
  std::vector<ScoredToken> unsent_tokens_;
  std::optional<Finish> finish_;
};

}  // namespace waybill
