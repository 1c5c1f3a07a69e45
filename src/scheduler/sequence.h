// The scheduler's record of a request and of each of its choices.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "scheduler/checked_request.h"
#include "scheduler/logit_edits.h"
#include "scheduler/route_record.h"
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
  int resident_choices = 0;
  std::optional<int> cached_tokens;  // Set when the first choice starts.
  std::optional<Stem> stem;
};

// Where a sequence's K and V are. Pre-emption resets this and nothing else.
struct Residence {
  std::vector<PageId> pages;
  int computed = 0;      // Positions.
  int sealed_pages = 0;  // The first ones, which the prefix tree has been offered.
};

// One choice. Its tokens, their scores and its routes only ever grow.
class Sequence {
 public:
  // `job` must outlive this.
  Sequence(ScheduledJob& job, int choice, RouteRecord routes);

  ScheduledJob& job() const { return *job_; }
  const CheckedRequest& request() const { return job_->request; }
  int choice() const { return choice_; }
  std::span<const TokenId> tokens() const { return tokens_; }
  int size() const { return static_cast<int>(tokens_.size()); }
  std::span<const LogitEdit> edits() const { return edits_.edits(); }
  bool finished() const { return finish_.has_value(); }

  RouteRecord& routes() { return routes_; }
  Residence& residence() { return residence_; }
  const Residence& residence() const { return residence_; }
  bool resident() const { return !residence_.pages.empty(); }
  int uncomputed() const { return size() - residence_.computed; }

  // The first position whose logits are still wanted. Those before the last score the prompt.
  int FirstWantedPosition() const;

  void AddPromptScore(ScoredToken score);
  // Appends a drawn token, and finishes if that meets a stop condition. `vocabulary` is read only
  // if the request has stop strings.
  void Accept(ScoredToken drawn, const Vocabulary* vocabulary);
  // For a request that wants no tokens, once its prompt has run.
  void FinishWithoutOutput();
  void Interrupt(const Finish& finish) { finish_ = finish; }

  bool HasUpdate() const;
  Update TakeUpdate();

 private:
  int generated() const { return size() - static_cast<int>(request().prompt.size()); }
  std::optional<Finish> FindEnding(TokenId token, const Vocabulary* vocabulary);

  ScheduledJob* job_;
  int choice_;
  std::vector<TokenId> tokens_;  // The prompt and the output.
  RouteRecord routes_;
  Residence residence_;
  LogitEdits edits_;
  StopStrings::State stop_state_;
  int next_scored_;  // The position of the next prompt token to score.
  bool prompt_has_run_ = false;
  std::vector<ScoredToken> unsent_prompt_scores_;
  std::vector<ScoredToken> unsent_tokens_;
  std::optional<Finish> finish_;
};

}  // namespace waybill
